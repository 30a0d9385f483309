"""A secret from the environment reaches the ranks, and no file."""

import os

import pytest

from commands import PROJECT, toy
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.host import redaction
from twinstep.jobs.trials import make_trial
from twinstep.launch.rank import config_of
from twinstep.runs import continuation, lifecycle

TOY, SECRET = "+experiment=toy", "hunter2-0f9e8d7c"
NOTE = "model.note=${oc.env:TOKEN}"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("TWINSTEP_SECRET_VARIABLES", "{}")


def trial(*lines):
    return make_trial(Composer([str(PROJECT)]), lines)


def queued(*lines):
    made = trial(TOY, *lines)
    made.run.path.mkdir(parents=True)
    lifecycle.queue(made.config, made.run, made.command)
    return made.run


def leaks(folder):
    return [p for p in folder.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


def test_ranks_get_the_secret_and_the_folder_is_that_of_its_value(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "ordinary-place")
    run = queued(NOTE, "checkpoint.keep_best=${oc.env:DATA}/x")
    assert not leaks(tmp_path)
    assert "ordinary-place/x" in run.config_file.read_text()
    assert config_of(run).model.settings["note"] == SECRET
    assert trial(TOY, f"model.note={SECRET}").run == run
    assert continuation.has_work_left(trial(TOY, NOTE).config, run)


def test_a_stored_config_reads_no_secret_unasked():
    run = queued(NOTE)
    with pytest.raises(UsageError, match=r"add 'model.note=\$\{oc.env:TOKEN\}'"):
        trial(f"run.dir={run.path}")
    assert trial(f"run.dir={run.path}", NOTE).config.model.settings["note"] == SECRET
    os.environ["TWINSTEP_SECRET_VARIABLES"] = "{}"
    with pytest.raises(UsageError, match="did not inherit"):
        config_of(run)


def test_another_value_is_a_changed_setting_and_is_not_shown(monkeypatch):
    run = queued(NOTE)
    monkeypatch.setenv("TOKEN", "another-0f9e8d7c")
    with pytest.raises(UsageError, match="other settings") as refusal:
        continuation.has_work_left(trial(TOY, NOTE, f"run.dir={run.path}").config, run)
    assert "0f9e8d7c" not in str(refusal.value)


def test_a_short_secret_is_hidden_only_in_its_own_setting(monkeypatch):
    monkeypatch.setenv("TOKEN", "jax")
    stored = queued(NOTE).stored_config()
    assert redaction.PLACEHOLDER.fullmatch(stored["model"]["note"])
    assert stored["backend"]["name"] == "jax"


@pytest.mark.system
def test_no_file_of_a_sweep_holds_the_secret(twinstep, tmp_path):
    tracked = "tracker=wandb", "tracker.mode=offline", "tracker.notes=${oc.env:TOKEN}"
    command = toy(NOTE, *tracked, "backend=lightning", "schedule.steps=5", "-m")
    twinstep(*command, "run.stop_at=2")
    twinstep(*command)
    assert list(tmp_path.rglob("model.json"))
    assert list(tmp_path.rglob("report.html"))
    assert not leaks(tmp_path)
