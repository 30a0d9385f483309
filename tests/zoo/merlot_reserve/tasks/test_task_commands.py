"""Finetuning, converting and submitting, as a user runs them."""

import csv
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from commands import assert_same, train
from question_sets import THINGS, TINY, read_lines, write_lines, write_tvqa, write_vcr
from references import Reference
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.released import canonical_weights

TASKS = "vcr", "tvqa"
METRICS = {"vcr": ("qa_acc", "qar_acc", "q2ar_acc"), "tvqa": ("text_acc", "audio_acc", "joint_acc")}
FROM_SCRATCH = "init_from=null", "init.skip=[]"
SHORT = "schedule.steps=3", "schedule.batch_size=2", "log.every=1", "eval.every=3"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {"vcr": write_vcr(folder / "vcr"), "tvqa": write_tvqa(folder / "tvqa")}


def finetuning(task, roots, *overrides):
    start = f"+experiment=merlot_reserve_{task}", f"dataset.root={roots[task]}"
    return *start, *TINY, *FROM_SCRATCH, "model.lang_seq_len=40", *overrides


def table(path):
    with path.open() as file:
        return list(csv.reader(file))


def archive(path):
    with zipfile.ZipFile(path) as opened:
        return {name: json.loads(opened.read(name)) for name in opened.namelist()}


def write_finetuned(path, task):
    """Writes a checkpoint as the original's finetuning saves it, and its tokenizer."""
    from flax.serialization import msgpack_serialize
    from flax.traverse_util import unflatten_dict

    dropped = ("head", "span_encoder") + ("audio_encoder",) * (task == "vcr")
    found = Reference("merlot_reserve").tensors("weights")
    found = {name: each for name, each in found.items() if not name.startswith(dropped)}
    width, rng = found["token_encoder/Embed_0/embedding"].shape[1], np.random.default_rng(0)
    found["token_encoder/Embed_0/embedding"] = rng.normal(size=(320, width)).astype(np.float16)
    found["proj/kernel"] = rng.normal(size=(width, 1)).astype(np.float16)
    path.parent.mkdir()
    tree = {"step": 7, "params": unflatten_dict(found, "/"), "opt_state": None}
    path.write_bytes(msgpack_serialize(tree))
    path.with_name("lowercase_encoder.json").write_text(tokens.train(THINGS, 320).json)
    return canonical_weights(found)


@pytest.mark.system
@pytest.mark.parametrize("task", TASKS)
def test_the_twins_train_alike(task, roots, trained):
    runs = [
        trained(*finetuning(task, roots, *SHORT, "optimizer.lr=1e-4", f"backend={backend}"))
        for backend in ("lightning", "jax")
    ]
    assert_same(*runs, tolerance=2e-4)
    metrics = runs[0].summary["metrics"]
    assert runs[0].main_metrics == [metrics[f"eval/{METRICS[task][-1]}"]]
    chance = {"vcr": np.log(4), "tvqa": 2 * np.log(5)}[task]
    assert runs[0].curve()[0] == pytest.approx(chance, abs=0.1)


@pytest.mark.system
def test_parity_compares_the_twins_that_the_data_chooses(roots, twinstep):
    words = [each for each in finetuning("vcr", roots, *SHORT) if "precision" not in each]
    said = twinstep("parity", *words, "--steps", "1", "--json")
    assert json.loads(said[said.index("{\n") :])["agree"]


@pytest.mark.system
def test_converted_vcr_weights_evaluate_and_fill_the_leaderboard_s_table(roots, twinstep, tmp_path):
    expected = write_finetuned(tmp_path / "saved/ckpt_7", "vcr")
    twinstep("convert", "merlot_reserve", "saved", "-o", "export", "model.output_grid=[2,4]")
    weights = load_file(tmp_path / "export/model.safetensors")
    assert expected.keys() - weights.keys() == {"contrastive_scales", "proj.weight"}
    np.testing.assert_equal(weights["score"], expected["proj.weight"][0])

    twinstep("predict", "export", roots["vcr"], "-o", "a.csv", "backend=lightning")
    header, *rows = table(tmp_path / "a.csv")
    assert header[:5] == ["annot_id", *(f"answer_{n}" for n in range(4))]
    assert header[-2:] == ["rationale_conditioned_on_a3_2", "rationale_conditioned_on_a3_3"]
    assert [row[0] for row in rows] == [f"test-{3 * n}" for n in range(8)]
    chances = np.array([row[1:] for row in rows], float).reshape(8, 5, 4)
    np.testing.assert_allclose(chances.sum(-1), 1, atol=1e-5)

    # The held-out questions are the test's with labels, so the table must explain their loss.
    data = "dataset=vcr", f"dataset.root={roots['vcr']}", "backend=lightning"
    twinstep("eval", "export", *data, "-o", "scores")
    metrics = json.loads((tmp_path / "scores/results.json").read_text())[0]["metrics"]
    n = np.arange(8)
    right = chances[n, 0, n % 4], chances[n, 1 + n % 4, 3 - n % 4]
    assert metrics["eval/loss"] == pytest.approx(-np.log(right).mean(), abs=1e-4)
    assert "have no labels" in twinstep("eval", "export", *data, "--split", "test", expect=2)


@pytest.mark.system
def test_converted_tvqa_weights_fill_the_leaderboard_s_archives(roots, twinstep, tmp_path):
    write_finetuned(tmp_path / "saved/renamed", "tvqa")
    for name in ("export", "other"):
        twinstep(
            "convert", "merlot_reserve", "saved/renamed", "-o", name, "model.output_grid=[2,2]"
        )
    test = roots["tvqa"] / "tvqa_qa_release/tvqa_test_public.jsonl"
    options = "backend=lightning", "model.lang_seq_len=64"
    twinstep("predict", "export", test, "-o", "a.csv", *options)
    header, *rows = table(tmp_path / "a.csv")
    twinstep(
        "predict", "export", "other", test, "-o", "two", *options, "model.leaderboard.author=A"
    )
    for variant in ("text", "audio", "joint"):
        found = archive(tmp_path / f"two/{variant}.zip")
        chosen = {row[0]: int(row[header.index(variant)]) for row in rows}
        assert found["prediction_test_public.json"] == chosen
        assert list(found["prediction_val.json"]) == [f"00010{n}" for n in range(5)]
        meta = found["meta.json"]
        assert (meta["is_ensemble"], meta["with_ts"], meta["author"]) == (True, True, "A")
        assert (len(found), len(meta)) == (3, 9)

    broken = write_tvqa(tmp_path / "broken", 1)
    path = broken / test.relative_to(roots["tvqa"])
    write_lines(path, [read_lines(path)[0] | {"vid_name": "gone"}])
    assert "gone.mp3" in twinstep("predict", "export", broken, "-o", "no", *options, expect=2)
    assert not (tmp_path / "no").exists()


@pytest.mark.learn
@pytest.mark.parametrize("backend", ["lightning", "jax"])
@pytest.mark.parametrize("task", TASKS)
def test_a_small_set_is_overfitted(task, backend, roots, twinstep, tmp_path):
    """Only the picture, the subtitles or the sound tells these questions apart."""
    size = f"schedule.batch_size={8 if task == 'vcr' else 5}"
    # From random weights, TVQA's loss rests on plateaus for several hundred steps.
    steps = 400 if task == "vcr" else 1200
    settings = f"schedule.steps={steps}", size, f"eval.every={steps}", "optimizer.lr=1e-3"
    settings += ("schedule.phases.warmup.length=10%",)
    run = train(tmp_path / "run", *finetuning(task, roots, *settings, f"backend={backend}"))
    assert [run.summary["metrics"][f"eval/{name}"] for name in METRICS[task]] == [1, 1, 1]
    if task == "vcr":
        twinstep("predict", run.path, roots[task] / "test.jsonl", "-o", "a.csv")
        chances = np.array([row[1:5] for row in table(tmp_path / "a.csv")[1:]], float)
        assert chances.argmax(1).tolist() == [0, 1, 2, 3] * 2
    else:
        twinstep("predict", run.path, roots[task], "-o", "zips")
        found = archive(tmp_path / "zips/audio.zip")
        assert found["prediction_test_public.json"] == {str(150000 + n): n for n in range(5)}
        assert found["meta.json"]["is_ensemble"] is False
