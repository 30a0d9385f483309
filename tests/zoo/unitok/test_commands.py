"""Evaluation, prediction and conversion."""

import argparse
import json
import os

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from commands import train
from references import Reference
from twinstep import Draws, UsageError
from twinstep.config.composer import Composer
from twinstep.data.twemoji import twemoji_pictures
from twinstep.weights import Lazy
from twinstep_zoo.pickles import read_pickle
from twinstep_zoo.unitok import UniTok
from twinstep_zoo.unitok.evaluation.held_out import retrieval
from twinstep_zoo.unitok.evaluation.protocols import ReferenceFolder, ZeroShotFolder
from twinstep_zoo.unitok.evaluation.zero_shot import ZeroShot, class_names
from twinstep_zoo.unitok.exporting import original_arguments, original_weights
from twinstep_zoo.unitok.prediction import read_codes
from twinstep_zoo.unitok.released import canonical_weights
from twinstep_zoo.unitok.settings import Scoring
from unitok_runs import TINY

LIGHTNING = *TINY, "backend=lightning"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for word in ("heart", "flag"):
        (root / word).mkdir()
        for file, _, content in [each for each in twemoji_pictures() if word in each[1]][:6]:
            (root / word / file).write_bytes(content)
    return root


def pixels(folder):
    return {path.name: np.asarray(Image.open(path)).tolist() for path in folder.iterdir()}


@pytest.mark.system
def test_pictures_become_codes_and_codes_pictures(trained, pictures, twinstep, tmp_path):
    run = trained(*LIGHTNING).path
    twinstep("predict", run, pictures, "-o", "codes.npz")
    assert np.load(tmp_path / "codes.npz")["codes"].shape == (12, 2, 2, 2)
    # The discriminator's backbone is not needed, so its absence does not matter.
    twinstep("predict", run, "codes.npz", "-o", "decoded", "model.discriminator.backbone=absent")
    twinstep("predict", run, pictures, "-o", "direct")
    assert pixels(tmp_path / "decoded") == pixels(tmp_path / "direct")
    assert pixels(tmp_path / "direct").keys() == {each.name for each in pictures.glob("*/*")}
    output = twinstep("predict", run, "direct", "-o", "direct", expect=2)
    assert "would overwrite" in output


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.zeros((1, 3, 2, 2), int), r"shape \(pictures, 8, rows, columns\)"),
        (np.zeros((1, 8, 2, 2)), "float64"),
        (np.full((1, 8, 2, 2), 4096), "0 to 4095"),
        (np.zeros((0, 8, 2, 2), int), "tokens fit"),
        (np.array([print]), "not an .npz"),
    ],
)
def test_unfit_codes_are_refused(codes, message, tmp_path):
    np.savez(tmp_path / "codes.npz", codes=codes)
    with pytest.raises(UsageError, match=message):
        read_codes(tmp_path / "codes.npz", UniTok())


def tiny_classifier(tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "tiny-net")
    described = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "tiny-net/preprocessor_config.json").write_text(json.dumps(described))
    return "tiny-net"


@pytest.mark.system
def test_eval_adds_zero_shot_and_labelled_scores(trained, pictures, twinstep, tmp_path):
    tiny_classifier(tmp_path)
    scoring = f"model.scoring={{features:tiny-net,zero_shot:{{emoji:{pictures}}}}}"
    run = trained(*LIGHTNING)
    output = twinstep("eval", run.path, scoring, "-o", "scores")
    assert "not the standard Inception's" in output
    metrics = json.loads((tmp_path / "scores/results.json").read_text())[0]["metrics"]
    assert metrics["eval/psnr"] == pytest.approx(run.summary["metrics"]["eval/psnr"])
    assert metrics["eval/rfid_tiny_net"] > 0
    assert 1 <= metrics["eval/inception_score_tiny_net"] <= 3
    assert "eval/rfid" not in metrics
    assert metrics["eval/zero_shot_emoji_top5"] == 1
    assert 12 * metrics["eval/zero_shot_emoji_top1"] in range(13)


@pytest.mark.system
def test_an_original_export_comes_back_and_is_scored_by_the_presets(
    trained, pictures, twinstep, tmp_path
):
    run = trained(*LIGHTNING).path
    assert "cannot load" in twinstep("export", run, "--format", "original", "-o", "original")
    twinstep("convert", "unitok", "original/unitok_tokenizer.pth", "-o", "back")
    (tmp_path / "texts.txt").write_text("red heart\nflag")
    for name, weights in {"before": run, "after": "back"}.items():
        twinstep("predict", weights, pictures, "texts.txt", "-o", f"{name}.npz", LIGHTNING[-1])
    np.testing.assert_equal(*(dict(np.load(tmp_path / f"{n}.npz")) for n in ("before", "after")))

    def scores(preset, *more):
        data = f"dataset={preset}", f"dataset.root={pictures}", "dataset.image_size=32"
        twinstep("eval", "back", *data, *more, LIGHTNING[-1], "-o", preset)
        return json.loads((tmp_path / preset / "results.json").read_text())[0]["metrics"]

    found = scores("unitok_zero_shot")
    assert (found["eval/examples"], found["eval/zero_shot_top5"]) == (12, 1)
    found = scores("unitok_rfid", f"model.scoring.features={tiny_classifier(tmp_path)}")
    assert found["eval/examples"] == 12 and found["eval/rfid_tiny_net"] > 0


def first_picture(dataset):
    data = dataset.open()
    return data.val.read(np.arange(1), Draws(0, "eval", 0, np.arange(1)))["image"][0]


def test_the_protocols_crop_as_the_original_does(tmp_path, capsys):
    noise = np.random.default_rng(0).integers(0, 256, (32, 39, 3), np.uint8)
    for number in range(10):
        (tmp_path / f"n{number:08}").mkdir()
        Image.fromarray(noise).save(tmp_path / f"n{number:08}/a.png")
    root = str(tmp_path)
    # torchvision rounds the margins 11.5 and 1.5 up, since it rounds halves to even.
    cropped = first_picture(ReferenceFolder(root=root, image_size=16))
    np.testing.assert_array_equal(cropped, noise[8:24, 12:28])
    assert "39×32 pixels" in capsys.readouterr().err
    resized = np.asarray(Image.fromarray(noise).resize((19, 16), Image.Resampling.BICUBIC))
    cropped = first_picture(classes := ZeroShotFolder(root=root, image_size=16))
    np.testing.assert_array_equal(cropped, resized[:, 2:18])
    with pytest.raises(UsageError, match=r"a\.png has 39×32 pixels, too few"):
        first_picture(ReferenceFolder(root=root))
    with pytest.raises(UsageError, match=r"model\.scoring\.features="):
        UniTok().check(ReferenceFolder(root=root).open().facts)
    with pytest.raises(UsageError, match="only if all 1,000"):
        UniTok(lpips=None).check(classes.open().facts)
    ZeroShot(UniTok(scoring=Scoring(zero_shot={"part": root})))
    assert "model.scoring.zero_shot.part is prompted with ids" in capsys.readouterr().err
    with pytest.raises(UsageError, match="augment has no effect"):
        ZeroShotFolder(root=root, augment=True)
    with pytest.raises(UsageError, match="only for `twinstep eval`"):
        UniTok().prepare_data(classes.open())


@pytest.mark.system
@pytest.mark.parametrize(("name", "parameters"), [("base", 317_502_660), ("large", 820_298_692)])
def test_the_published_sizes_export_as_the_originals_variants(name, parameters):
    config = Composer().config([f"+experiment=unitok_{name}", "dataset.root=absent"])
    definition, facts = config.model.build(), {"image_size": [256, 256], "channels": 3}
    facts["preprocessing"] = {"height": 256, "width": 256, "channels": 3, "resize": "bicubic"}
    assert original_arguments(definition, facts) == {
        "model": f"vitamin_{name}",
        "img_size": 256,
        "embed_dim": 768,
        "vocab_size": 32768,
        "vocab_width": 64,
        "num_codebooks": 8,
        "text_width": 768,
        "text_heads": 12,
        "text_layers": 12,
        "text_vocab_size": 49408,
        "text_context_length": 77,
    }
    zero = np.float32(0)
    weights = {n: Lazy.of(np.broadcast_to(zero, s)) for n, s in definition.shapes().items()}
    found, buffers = original_weights(weights), ("vocab_usage", "zero_k_bias")
    assert sum(np.prod(t.shape) for n, t in found.items() if not n.endswith(buffers)) == parameters
    assert found["quant_proj.attn.zero_k_bias"].shape == definition.widths[2:]
    assert canonical_weights(found).keys() == weights.keys() - {"quantizer.updates"}


def test_files_for_scoring_are_found_before_training(tmp_path):
    run = train(tmp_path / "run", *LIGHTNING, "model.scoring.features=inception.pth", expect=2)
    assert "inception.pth does not exist" in run.output
    assert not run.rows


def test_retrieval_counts_equal_captions_once_and_ties_as_misses():
    features, ids = np.eye(3)[[0, 0, 1, 2]], np.array([[5], [5], [6], [7]])
    assert set(retrieval(features, features, ids).values()) == {1}
    assert retrieval(np.eye(3)[[0, 1, 1, 2]], features, ids)["recall_at_1"] == 0.75
    assert retrieval(features * 0, features, ids)["recall_at_1"] == 0


def test_imagenets_folders_get_their_names():
    numbered = sorted(map(str, range(1000)))
    assert class_names({"class_names": numbered}, Scoring())[:3] == [
        "tench",
        "goldfish",
        "brambling",
    ]
    assert (
        class_names({"class_names": [f"n{n:08}" for n in range(1000)]}, Scoring())[1] == "goldfish"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_names_are_read_as_people_save_them(encoding, tmp_path):
    (tmp_path / "names.txt").write_bytes("café \r\n\r\ncat\r\n".encode(encoding))
    scoring = Scoring(class_names=str(tmp_path / "names.txt"))
    assert class_names({"class_names": ["a", "b"]}, scoring) == ["café", "cat"]
    with pytest.raises(UsageError, match="2 names, and the data has 3"):
        class_names({"class_names": ["a", "b", "c"]}, scoring)
    with pytest.raises(UsageError, match="'café' has no"):
        ZeroShot(UniTok(scoring=Scoring(templates=scoring.class_names)))


class Hostile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Arguments(argparse.Namespace):
    pass


@pytest.mark.system
def test_a_release_is_converted_and_can_be_trained_further(twinstep, tmp_path):
    import torch

    stored = Reference("unitok").tensors("weights")
    state = {n[7:]: torch.tensor(t) for n, t in stored.items() if n.startswith("unitok.")}
    torch.save({"trainer": {"unitok": state}, "args": Arguments(img_size=48)}, tmp_path / "u.pth")
    twinstep("convert", "unitok", "u.pth", "-o", "export")
    weights = load_file(tmp_path / "export/model.safetensors")
    expected = stored["unitok.quantizer.codebooks.1.codebook.weight"]
    np.testing.assert_array_equal(weights["quantizer.codebooks"][1], expected)
    (tmp_path / "heart.png").write_bytes(twemoji_pictures()[0][2])
    twinstep("predict", "export", "heart.png", "-o", "again.png", "backend=lightning")
    assert Image.open(tmp_path / "again.png").size == (48, 48)
    assert UniTok().adopt({"logit_scale": 1}, {"disc.0": 2, "logit_scale": 3}) == {
        "logit_scale": 1,
        "disc.0": 2,
    }


def test_a_pickle_never_runs_its_code(tmp_path):
    import torch

    torch.save({"args": Hostile(tmp_path / "made")}, tmp_path / "hostile.pth")
    with pytest.raises(UsageError, match=r"not a (UniTok release|PyTorch file)"):
        UniTok.convert(tmp_path / "hostile.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_pickle_is_named(content, tmp_path):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(UsageError, match=r"weights\.pth"):
        read_pickle(tmp_path / "weights.pth")
