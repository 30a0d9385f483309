"""The commands, as a user runs them, on a few short videos."""

import csv
import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

from commands import Command, train
from films import write_subtitled
from references import Reference
from twinstep.cli.main import run as main
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.released import canonical_weights

pytestmark = pytest.mark.system
SHORT = "backend=lightning", "schedule={steps:10,batch_size:4}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    names = "a.mp4", "b.mkv", "val/c.webm"
    asked = {"question": "w1", "answers": ["w2", "w3", "=w4"], "label": 1}
    rows = [asked | {"video": name, "start": start} for name in names for start in range(3)]
    rows[0] |= {"answers": ["w2", "w3"], "label": "1", "start": "0.0"}  # as a spreadsheet exports
    for name in names:
        write_subtitled(root / name, 12, fps=1)
    (root / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.fixture(scope="module")
def pretrained(trained, root):
    return trained("+experiment=merlot_reserve", "dataset=videos", f"dataset.root={root}", *SHORT)


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tokenizer_of(run):
    return json.loads((run.path / "export/model.json").read_text())["facts"]["tokenizer"]


def test_a_run_logs_temperatures_and_retrieval_beside_its_chance(pretrained):
    metrics = pretrained.summary["metrics"]
    for name in ("imgs_to_audio", "text_to_audio", "stuff_to_span"):
        assert metrics[f"train/{name}_scale"] != 1
        temperature = np.exp(-metrics[f"eval/{name}_scale"])
        assert metrics[f"eval/{name}_temperature"] == pytest.approx(temperature)
    assert metrics["eval/imgs_to_audio_chance"] == 1 / (4 * metrics["eval/examples"])
    assert 0 <= metrics["eval/audio2text_accuracy_silenced"] <= 1
    assert pretrained.main_metrics[0] == metrics["eval/imgs_to_audio_accuracy"]


def test_predict_ranks_labels_from_an_export_alone(pretrained, root, twinstep, tmp_path):
    (tmp_path / "labels.txt").write_text("w1\r\n\r\n=w2\r\n", "utf-8-sig")
    start = "predict", pretrained.path / "export", "backend=lightning", "-o", "out.csv"
    twinstep(
        *start, root / "a.mp4", f"{root}/val/", "labels.txt", "w3", "model.ask.prompt=w <MASK>"
    )
    rows = table(tmp_path / "out.csv")
    assert [row["rank"] for row in rows] == ["1", "2", "3"] * 2
    assert {row["label"] for row in rows} == {"w1", "'=w2", "w3"}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(2, abs=1e-4)
    assert "more than model.text_span_length" in twinstep(
        *start, "a.mp4", "w", "x y z " * 3, expect=2
    )


def test_embeddings_match_their_inputs_and_the_labels_scores(pretrained, root, twinstep, tmp_path):
    (tmp_path / "texts.txt").write_text("w1\r\n\r\nw4\r\nw1\r\n", "utf-16")
    start = "predict", pretrained.path, "model.ask.prompt=<MASK> w <MASK>"
    inputs = root / "a.mp4", f"{root}/val/", "texts.txt"
    for backend in ("jax", "lightning"):
        twinstep(*start, *inputs, f"backend={backend}", "model.ask.start=2", "-o", f"{backend}.npz")
    found, other = np.load(tmp_path / "lightning.npz"), np.load(tmp_path / "jax.npz")
    assert found["text"].tolist() == ["w1", "w4", "w1"]
    assert found["video"].tolist() == [str(root / "a.mp4")] * 5 + [str(root / "val/c.webm")] * 5
    assert (
        found["start"].tolist() == [2, 4, 6, 8, 10] * 2
        and (found["end"] == found["start"] + 2).all()
    )
    assert found["subtitle"][:2].tolist() == [["w2", "", "w3"], ["w4", "", "w5"]]
    np.testing.assert_allclose(
        found["subtitle_embedding"][1, 0], found["text_embedding"][1], atol=1e-5
    )
    assert not found["subtitle_embedding"][:, 1].any()
    for name, shape in {"frame": (10, 64), "audio": (10, 3, 64), "mask": (10, 2, 64)}.items():
        vectors = found[f"{name}_embedding"]
        assert vectors.shape == shape
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=-1), 1, atol=1e-3)
        np.testing.assert_allclose(vectors, other[f"{name}_embedding"], atol=1e-4)
    # The films' brightness repeats every eight seconds, and only their third second is loud.
    frames, sound = found["frame_embedding"], found["audio_embedding"][:, 0]
    assert np.linalg.norm(frames[1:5] - frames[0], axis=1).argmin() == 3
    assert np.allclose(sound[2], sound[3], atol=1e-5) and not np.allclose(
        sound[0], sound[3], atol=1e-3
    )

    second_window = "model.ask={start:6,segment:0}", "backend=lightning"
    twinstep(*start, root / "a.mp4", "w4", "w1", *second_window, "-o", "a.csv")
    logits = [float(row["logit"]) for row in table(tmp_path / "a.csv") if row["label"] == "w4"]
    assert 100 * found["mask_embedding"][2] @ found["text_embedding"][1] == pytest.approx(
        logits, abs=2e-3
    )


def test_the_second_stage_continues_from_weights_moments_and_tokenizer(pretrained, root, tmp_path):
    data = "dataset=videos", f"dataset.root={root}", "dataset.held_out=[a.mp4]"
    start = "+experiment=merlot_reserve_stage2", f"init_from={pretrained.path}"
    run = train(tmp_path / "run", *start, *data, *SHORT)
    assert f"optimizer's state for {len(run.weights())} of them" in run.output
    assert tokenizer_of(run) == tokenizer_of(pretrained)
    assert str(pretrained.path) not in (run.path / "export/model.json").read_text()


def test_finetuning_learns_its_answers_and_predicts_them(pretrained, root, twinstep, tmp_path):
    data = "dataset=video_questions", f"dataset.root={root}", "dataset.segments=2"
    start = "+experiment=merlot_reserve_choice", f"init_from={pretrained.path}"
    run = train(tmp_path / "run", *start, *data, *SHORT)
    assert not [name for name in run.weights() if name.startswith(("head", "span_encoder"))]
    assert run.summary["metrics"]["eval/accuracy"] == 1 and run.main_metrics == [1]
    assert run.summary["metrics"]["eval/chance"] == pytest.approx(1 / 3)
    scores = {}
    for backend in ("lightning", "jax"):
        twinstep("predict", run.path, root / "questions.jsonl", f"backend={backend}", "-o", "a.csv")
        rows = table(tmp_path / "a.csv")
        assert [row["answer"] for row in rows if row["rank"] == "1"] == ["w3"] * 9
        scores[backend] = [float(row["logit"]) for row in rows]
    assert scores["jax"] == pytest.approx(scores["lightning"], abs=3e-4)


def test_convert_says_which_stage_it_assumes_and_how_to_get_the_other(tmp_path, capsys):
    from flax.serialization import msgpack_serialize
    from flax.traverse_util import unflatten_dict

    released = Reference("merlot_reserve").tensors("weights")
    content = msgpack_serialize({"params": unflatten_dict(released, "/")})

    def converted(name, *overrides):
        (file := tmp_path / name).write_bytes(content)
        output = tmp_path / f"{name}-{len(overrides)}"
        assert main(["convert", "merlot_reserve", str(file), "-o", str(output), *overrides]) == 0
        return json.loads((output / "model.json").read_text())["model"], capsys.readouterr().out

    (first, of_first), (second, of_second) = converted("renamed"), converted("base_resadapt")
    assert "12×20 is assumed" in of_first and "18×32 is assumed" in of_second
    for name, said, other in (("renamed", of_first, second), ("base_resadapt", of_second, first)):
        settings, said = converted(name, *shlex.split(said.splitlines()[1]))
        assert settings == other and "assumed" not in said


def test_convert_reads_a_release_with_its_tokenizer(root, twinstep, tmp_path):
    from flax.serialization import msgpack_serialize
    from flax.traverse_util import unflatten_dict

    released, name = (
        Reference("merlot_reserve").tensors("weights"),
        "token_encoder/Embed_0/embedding",
    )
    released[name] = np.resize(released[name], (300, released[name].shape[1]))
    tree = {"step": 7, "params": unflatten_dict(released, "/"), "opt_state": None}
    (tmp_path / "base").write_bytes(msgpack_serialize(tree))
    (tmp_path / "lowercase_encoder.json").write_text(tokens.train(["a cat"], 300).json)
    twinstep("convert", "merlot_reserve", "base", "-o", "export")
    found = load_file(tmp_path / "export/model.safetensors")
    np.testing.assert_equal(found, canonical_weights(released))
    twinstep("predict", "export", root / "a.mp4", "cat", "dog", "backend=lightning", "-o", "a.csv")
    assert len(table(tmp_path / "a.csv")) == 2
    refusal = Command("convert", "merlot_reserve", "a.csv", "-o", "no", cwd=tmp_path).wait(2).output
    assert "is not a MERLOT Reserve checkpoint" in refusal
