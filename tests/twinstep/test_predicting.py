"""Ensembles and pipes in `predict`, and overrides in `convert`."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from commands import CHECKOUT, PROJECT
from twinstep.cli.main import run as main
from twinstep.weights import Lazy, open_safetensors, write_safetensors

OURS = f"--config-dir={PROJECT}"
STORED = CHECKOUT / "tests/formats/2/lightning/export"


@pytest.fixture(scope="module")
def exports(trained, tmp_path_factory):
    """Two sets of weights for one model."""
    folder = tmp_path_factory.mktemp("exports")
    run = trained(OURS, "+experiment=toy", "backend=lightning")
    weights = open_safetensors(run.path / "export/model.safetensors")[0]
    for name, scale in (("a", 1), ("b", 0.5)):
        file = folder / f"{name}.safetensors"
        write_safetensors(
            file, {key: Lazy.of(each.read() * scale) for key, each in weights.items()}
        )
        assert main(["convert", "guessing", str(file), "-o", str(folder / name), OURS]) == 0
    np.savetxt(folder / "x.txt", np.random.default_rng(0).normal(size=(5, 6)))
    return folder


@pytest.fixture
def refusal(capsys, exports, monkeypatch):
    monkeypatch.chdir(exports)

    def call(*arguments):
        assert main([*map(str, arguments), OURS]) == 2
        return " ".join(capsys.readouterr().err.split())

    return call


@pytest.fixture
def predicting_toy(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.setattr("toy.Toy.predict", lambda *arguments: None)


@pytest.mark.parametrize("source", ["x.txt", "--split=val"])
def test_a_model_that_cannot_predict_says_so_first_with_the_ways_out(source, monkeypatch, capsys):
    monkeypatch.setattr("twinstep.cli.predict.submit", lambda *_: pytest.fail("Ranks started."))
    assert main(["predict", str(STORED), source, "-o", "y.txt", OURS]) == 2
    said = capsys.readouterr().err
    assert "toy.Toy cannot predict" in said
    assert "model=supervised" in said and "twinstep.load_torch" in said


def test_a_model_that_reads_only_inputs_refuses_a_split(predicting_toy, capsys):
    assert main(["predict", str(STORED), "--split=val", "-o", "y.txt", OURS]) == 2
    assert "Name the inputs" in capsys.readouterr().err


@pytest.mark.system
def test_an_ensemble_gives_the_mean_of_its_members(backend, exports, twinstep, tmp_path):
    def guesses(*names):
        runs = [exports / name for name in names]
        twinstep("predict", *runs, exports / "x.txt", "-o", "y.txt", f"backend={backend}", OURS)
        return np.loadtxt(tmp_path / "y.txt")

    a, b = guesses("a"), guesses("b")
    assert abs(a - b).max() > 0.01
    np.testing.assert_allclose(guesses("a", "b"), (a + b) / 2, atol=1e-6)


def test_only_what_the_model_lists_is_averaged(exports, twinstep, trained, refusal, predicting_toy):
    words = exports / "a", exports / "b", exports / "x.txt", "-o", "y.txt", OURS
    said = twinstep("predict", *words, "model.method=other", "backend=lightning", expect=2)
    assert "`other`, which cannot be averaged" in said
    run = trained(OURS, "+experiment=toy", "backend=lightning").path
    said = refusal("predict", run, run / "export", "x.txt", "-o", "y.txt")
    assert "toy.Toy has no outputs that may be averaged" in said


def test_members_must_be_distinct_and_mean_the_same(exports, refusal, tmp_path):
    assert "named twice" in refusal("predict", "a", "./a", "x.txt", "-o", "y.txt")
    card = shutil.copytree(exports / "b", tmp_path / "c") / "model.json"
    changed = json.loads(card.read_text()) | {"facts": {"class_names": ["dog", "cat"]}}
    card.write_text(json.dumps(changed))
    said = refusal("predict", "a", card.parent, "x.txt", "-o", "y.txt")
    assert "they differ in the data's class_names" in said


def test_a_run_and_its_own_export_are_one_member(trained, refusal, predicting_toy, monkeypatch):
    run = trained(OURS, "+experiment=toy", "backend=lightning").path
    monkeypatch.setattr("toy.Toy.ensemble_methods", ("predict",))
    assert "named twice" in refusal("predict", run, run / "export", "x.txt", "-o", "y.txt")


def test_only_a_model_that_streams_writes_to_stdout(trained, refusal, predicting_toy):
    run = trained(OURS, "+experiment=toy", "backend=lightning").path
    assert "cannot write to stdout" in refusal("predict", run, "x.txt", "-o", "-")


def test_ranks_cannot_share_a_pipe(refusal):
    words = "predict", "a", "-", "-o", "y.txt", "backend=lightning", "backend.devices=2"
    assert "Several ranks cannot share `-`" in refusal(*words)


@pytest.mark.system
def test_a_pipe_carries_the_result_alone_and_a_full_disk_is_an_error(exports):
    command = sys.executable, "-m", "twinstep", "predict", "a", "-", "-o", "-", OURS
    options = {"cwd": exports, "input": (exports / "x.txt").read_text(), "text": True}
    done = subprocess.run(command, capture_output=True, check=True, **options)
    assert np.loadtxt(io.StringIO(done.stdout)).shape == (5, 5)
    assert "Guessed" in done.stderr
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, **options)
    assert done.returncode == 2
    assert "No space left" in done.stderr


def test_convert_names_a_folder_that_it_cannot_write(exports, capsys):
    output = exports / "x.txt/out"
    assert main(["convert", "guessing", str(exports / "a.safetensors"), f"-o{output}", OURS]) == 1
    assert "cannot be written" in " ".join(capsys.readouterr().err.split())


def test_convert_takes_settings_that_leave_the_shapes_alone(exports, refusal, tmp_path):
    words = "convert", "guessing", str(exports / "a.safetensors"), "-o", str(tmp_path / "out")
    assert "no longer fit the model" in refusal(*words, "model.hidden=9")
    assert "seed=1 has no effect" in refusal(*words, "seed=1")
    assert not (tmp_path / "out").exists()
    assert main([*words, "model.dropout=0.25", OURS]) == 0
    assert json.loads((tmp_path / "out/model.json").read_text())["model"]["dropout"] == 0.25
