"""The run folder: repeating, changing, extending, going back, moving and copying."""

import json
import shlex
import shutil
import signal
import time

import numpy as np
import pytest

from commands import CHECKOUT, PROJECT, Command, Run, assert_same, assert_same_weights, toy, train
from twinstep.host.formats import FORMAT_VERSION
from twinstep.runs import lock

TORCH = toy("backend=lightning")
STORED = f"--config-dir={PROJECT}"


def folders(root):
    return sorted(root.glob("runs/toy/*"))


def test_a_run_leaves_its_files_and_a_repeat_only_prints_the_result(twinstep, tmp_path):
    twinstep(*TORCH, "eval.every=50%", "eval.quick_every=1epoch", "eval.quick_samples=20")
    (run,) = map(Run, folders(tmp_path))
    summary = run.summary
    assert (summary["status"], summary["step"], summary["format_version"]) == ("finished", 20, 2)
    assert {"command", "revision", "versions", "devices"} <= summary["attempts"][0].keys()
    assert {"eval/loss", "eval_ema/loss", "eval_all/loss", "eval_ema_all/loss"} < {
        *summary["metrics"]
    }
    assert [row["step"] for row in run.rows if "eval/loss" in row] == [10, 20]
    assert run.curve("eval_quick_train/examples").tolist() == [20, 20, 20]
    assert run.results[12, "train/epoch"] == 2
    assert run.weights("ema").keys() == run.weights().keys()

    assert "run.fresh=true" in twinstep(*TORCH)
    assert run.summary == summary
    twinstep(*TORCH, "run.fresh=true", "run.stop_at=5")
    assert f"{run.path.name}-2 from step 5" in twinstep(*TORCH)
    assert folders(tmp_path) == [run.path, run.path.with_name(f"{run.path.name}-2")]


def test_a_longer_run_is_new_and_says_how_to_extend_the_old_one(twinstep, tmp_path):
    twinstep(*TORCH)
    (old,) = map(Run, folders(tmp_path))
    first_losses = old.curve().tolist()
    output = twinstep(*TORCH, "schedule.steps=40", "run.stop_at=1")
    assert len(folders(tmp_path)) == 2
    offered = shlex.split(output.partition("To continue that one: twinstep ")[2].splitlines()[0])
    output = twinstep(*[each for each in offered if each != "run.stop_at=1"])
    assert "13–40" in output
    assert old.summary["phases"] == {"warmup": [0, 4], "main": [4, 12], "finetune": [12, 40]}
    assert old.summary["changes"][0]["differences"] == {"schedule.steps": [20, 40]}
    assert (old.curve()[:20].tolist(), len(old.curve())) == (first_losses, 40)


def test_changed_settings_are_shown_and_refused_unless_accepted(tmp_path):
    run = train(tmp_path / "run", *TORCH, "run.stop_at=6")
    before = run.summary, (run.path / "config.yaml").read_text()
    assert (
        "optimizer.lr: 0.01 → 0.5" in train(run.path, STORED, "optimizer.lr=0.5", expect=2).output
    )
    unfit = train(run.path, STORED, "model.width=4", "run.accept_changes=true", expect=2)
    assert "do not fit the model" in unfit.output
    assert (run.summary, (run.path / "config.yaml").read_text()) == before
    train(run.path, STORED, "optimizer.lr=0.5", "run.accept_changes=true", "log.every=2")
    assert run.results[8, "train/lr"] == 0.5


def test_data_that_changed_is_refused_and_data_that_moved_is_not(tmp_path):
    for name, offset in {"a": 1, "moved": 1, "other": 2}.items():
        (tmp_path / name).write_text(str(offset))
    run = train(tmp_path / "run", *TORCH, "dataset.file=a", "run.stop_at=4")
    assert "The data has changed" in train(run.path, STORED, "dataset.file=other", expect=2).output
    train(run.path, STORED, "dataset.file=moved", "run.stop_at=8")
    assert not run.summary["changes"]
    train(run.path, STORED, "dataset.file=other", "run.accept_changes=true")
    assert list(run.summary["changes"][0]["differences"]) == ["data"]


@pytest.mark.parametrize(("first", "second"), [("jax", "lightning"), ("lightning", "jax")])
def test_the_other_backend_continues_a_moved_run(first, second, trained, tmp_path):
    arguments = toy(f"backend={first}", experiment="toy_gan")
    train(tmp_path / "run", *arguments, "run.stop_at=15")
    moved = (tmp_path / "run").rename(tmp_path / "elsewhere, now (2)")
    assert_same(train(moved, STORED, f"backend={second}"), trained(*arguments), 1e-5)


@pytest.mark.system
def test_going_back_happens_once_and_deletes_nothing(trained, tmp_path):
    run = train(tmp_path / "run", *TORCH, "checkpoint.keep_last=null")
    assert "only at: 20, 12, 4" in train(run.path, STORED, "run.resume_from=5", expect=2).output
    train(run.path, STORED, "run.resume_from=4", "run.stop_at=9")
    assert (run.checkpoints, run.step) == ([4, 9], 9)
    assert {p.name for p in run.path.glob("checkpoints.aside/*/*")} == {"12", "20", "metrics.jsonl"}
    assert "from step 9" in train(run.path, STORED, "run.resume_from=4").output
    assert_same(run, trained(*TORCH))


@pytest.mark.system
def test_checkpoints_can_live_elsewhere_and_a_copy_leaves_the_originals_alone(trained, tmp_path):
    run = train(tmp_path / "run", *TORCH, "run.stop_at=3")
    train(run.path, STORED, "checkpoint.dir=scratch", "run.stop_at=7")
    originals = sorted(tmp_path.glob("scratch/*/checkpoints/*"))
    assert ([each.name for each in originals], run.checkpoints) == (["4", "7"], [3])
    copy = train(shutil.copytree(run.path, tmp_path / "copy"), STORED)
    assert_same(copy, trained(*TORCH))
    assert copy.summary["id"] != run.summary["id"]
    assert all(each.exists() for each in originals)


def test_edited_code_is_named(tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    arguments = f"--config-dir={project}", *TORCH[1:]
    run = train(tmp_path / "run", *arguments, "run.stop_at=3")
    with (project / "toy_torch.py").open("a") as file:
        file.write("# edited\n")
    assert "last ran: toy_torch.py." in train(run.path, *arguments).output
    assert run.summary["changed_source"] == ["toy_torch.py"]
    assert len({attempt["source"] for attempt in run.summary["attempts"]}) == 2


def test_a_folder_that_is_no_run_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious")
    assert "not a run" in train(tmp_path / "mine", *TORCH, expect=2).output
    assert (tmp_path / "mine/config.yaml").read_text() == "precious"


@pytest.mark.system
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR2"])
def test_a_signal_saves_and_leaves(name, trained, tmp_path):
    callback = f"+callbacks.stop={{_target_:toy.SignalAt,step:5,name:{name}}}"
    run = train(tmp_path / "run", *TORCH, callback, expect=128 + getattr(signal, name))
    assert run.summary["status"] == "stopped"
    assert 5 <= run.summary["step"] == run.checkpoints[-1] < 12
    assert_same(train(run.path, *TORCH), trained(*TORCH))


@pytest.mark.system
def test_an_interrupted_evaluation_runs_again(backend, trained, tmp_path):
    arguments, run = toy(f"backend={backend}"), Run(tmp_path / "run")
    command = Command(*arguments, "model.eval_delay=0.5", "run.dir=run", cwd=tmp_path)
    command.wait_for(lambda: 20 in run.checkpoints).signal(signal.SIGTERM)
    command.wait(expect=128 + signal.SIGTERM)
    assert not run.curve("eval/loss").size
    assert_same(train(run.path, *arguments), trained(*arguments))


@pytest.mark.system
def test_one_attempt_at_a_time_and_a_second_ctrl_c_leaves_at_once(twinstep, tmp_path):
    run = Run(tmp_path / "run")
    command = Command(*TORCH, "model.delay=1000", "run.dir=run", cwd=tmp_path)
    command.wait_for(lambda: run.path.joinpath("metrics.jsonl").exists())
    assert f"in use by process {command.pid}" in twinstep(*TORCH, "run.dir=run", expect=2)
    for _ in range(2):
        assert command.status is None
        command.signal(signal.SIGINT)
        time.sleep(0.3)
    command.wait(expect=128 + signal.SIGINT, timeout=60)
    assert run.summary["status"] == "stopped"
    twinstep(*TORCH, "run.dir=run")


@pytest.mark.parametrize("host", ["another-node", "vanished"])
def test_without_shared_locks_the_heartbeat_decides(host, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)  # as with Lustre's `localflock`
    if host == "vanished":
        (tmp_path / ".lock").write_text(json.dumps({"host": host, "pid": 1, "beat": 1e12}))
        assert lock.live_owner(tmp_path) is None
        return
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lock.socket, "gethostname", lambda: host)
        holder = lock.Lock(tmp_path)
    with holder:
        assert lock.live_owner(tmp_path)["host"] == host
    assert lock.live_owner(tmp_path) is None


@pytest.mark.parametrize("writer", ["jax", "lightning"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_format_continues(version, writer, backend, trained, tmp_path):
    stored = shutil.copytree(CHECKOUT / f"tests/formats/{version}/{writer}", tmp_path / "run")
    run = train(stored, STORED, f"backend={backend}")
    assert run.summary["attempts"][-1]["first_step"] == 15
    unbroken = trained(*toy(f"backend={writer}", experiment="toy_gan"))
    np.testing.assert_allclose(run.curve(), unbroken.curve(), rtol=1e-5)
    assert_same_weights(run, unbroken, 1e-5)
