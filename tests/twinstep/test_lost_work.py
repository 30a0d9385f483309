"""Whatever ends a run, its status is true and the same command continues it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from commands import Command, Run, assert_same, stranger, train
from twinstep.errors import RunError
from twinstep.launch import failures, sentinel
from twinstep.runs.checkpoints import STATE, FolderStore
from twinstep.runs.folder import RunFolder

system = pytest.mark.system
SAVING = stranger("checkpoint.every=4")


@system
@pytest.mark.parametrize("layout", ["backend.devices=1", "backend={devices:2,processes:2}"])
def test_any_folder_name_holds_a_whole_run(backend, layout, trained, tmp_path):
    layout = layout if backend == "jax" else layout.replace(",processes:2", "")
    command, folder = stranger(layout, backend=backend), tmp_path / "[v2] *? a::b/run"
    folder.mkdir(parents=True)
    train(folder, *command, "run.stop_at=5")
    assert_same(train(folder, *command), trained(*command))


@pytest.mark.parametrize("writer", ["jax", "lightning"])
def test_a_checkpoint_that_lacks_a_tensor_is_not_published(writer, request, tmp_path):
    run = shutil.copytree(request.config.rootpath / f"tests/formats/1/{writer}", tmp_path / "run")
    store = FolderStore(RunFolder(run))
    whole = store.all()[15]
    shapes = {name: each.shape for name, each in whole.state().items()}
    staged = shutil.copytree(whole.path / STATE, store.staging(16) / STATE)
    for path in (*staged.glob("*.safetensors"), *staged.glob("manifest.ocdbt")):
        path.unlink()
    with pytest.raises(RunError, match="lack or misshape"):
        store.publish(16, whole.manifest(), shapes)
    assert 16 not in store.all()


def test_a_typo_in_keep_best_is_refused_before_the_first_step(twinstep, tmp_path):
    output = twinstep(*stranger("checkpoint.keep_best=eval/los"), expect=2)
    assert "Did you mean eval/loss?" in output
    assert not (tmp_path / "runs").exists()


@system
@pytest.mark.parametrize("devices", [1, 2])
def test_a_stalled_run_fails_with_every_ranks_stack(devices, trained, tmp_path):
    command = *SAVING, f"backend.devices={devices}"
    stall = "run.stall_minutes=0.1"
    run = train(tmp_path / "run", *command, stall, env={"TROUBLE": "hang"}, expect=1)
    assert run.summary["status"] == "failed" and "no progress" in run.summary["error"]
    assert run.output.count("no progress") == 1
    logs = [(run.path / f"logs/rank-{rank}.log").read_text() for rank in range(devices)]
    assert all("in fit" in log for log in logs) and "in suffer" in logs[-1]
    assert_same(train(run.path, *command), trained(*command))


@system
def test_a_hang_that_keeps_the_interpreters_lock_fails_too(tmp_path):
    stall = "run.stall_minutes=0.05"
    run = train(tmp_path / "run", *SAVING, stall, env={"TROUBLE": "lock"}, expect=-signal.SIGABRT)
    assert run.summary["status"] == "failed" and "hung in native code" in run.summary["error"]
    assert "in suffer" in (run.path / "logs/rank-0.log").read_text()


def test_a_suspended_process_is_not_taken_for_one_that_hangs():
    with subprocess.Popen(["sleep", "600"]) as rank:
        rank.send_signal(signal.SIGSTOP)
        os.waitpid(rank.pid, os.WUNTRACED)
        command = [sys.executable, "-P", sentinel.__file__, str(rank.pid), "1", "run", "message"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as watcher:
            time.sleep(2.5)
        rank.kill()
    assert (watcher.returncode, rank.returncode) == (0, -signal.SIGKILL)


@system
@pytest.mark.parametrize("devices", [1, 2])
def test_a_signal_ends_a_run_that_hangs(devices, tmp_path):
    words = *SAVING, f"backend.devices={devices}", "run.signal_seconds=2", "run.dir=run"
    command = Command(*words, cwd=tmp_path, env={"TROUBLE": "hang"})
    command.wait_for((tmp_path / "hanging").exists).signal(signal.SIGTERM)
    assert "did not answer SIGTERM" in command.wait(128 + signal.SIGTERM, 120).output
    assert Run(tmp_path / "run").summary["status"] == "stopped"


@system
def test_a_hangup_saves_and_stops(trained, tmp_path):
    hangup = "+callbacks.at={_target_:toy.SignalAt,step:3,name:SIGHUP}"
    run = train(tmp_path / "run", *SAVING, hangup, expect=128 + signal.SIGHUP)
    assert run.summary["status"] == "stopped" and run.checkpoints[-1] == run.summary["step"]
    assert_same(train(run.path, *SAVING), trained(*SAVING))


@system
def test_nohup_is_honoured(tmp_path):
    hangup = "+callbacks.at={_target_:toy.SignalAt,step:3,name:SIGHUP}"
    run = train(tmp_path / "run", *SAVING, hangup, prefix=("nohup", sys.executable))
    assert run.summary["status"] == "finished"


@system
@pytest.mark.parametrize("sweep", [(), ("-m",)])
def test_a_closed_pipe_does_not_end_the_training(sweep, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "twinstep", *sweep, *SAVING, "run.dir=run"]
    subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=writing, timeout=600)
    os.close(writing)
    assert Run(tmp_path / "run").summary["status"] == "finished"


@system
@pytest.mark.parametrize(
    ("trouble", "devices", "message"),
    [
        ("exit", 1, "The run was ended by sys.exit(0) in"),
        ("exit", 2, "Rank 1 was ended by sys.exit(0) in"),
        ("crash", 2, "Rank 1 was killed by SIGSEGV"),
        ("memory", 1, "ran out of memory on the host"),
    ],
)
def test_a_failure_is_blamed_on_its_cause(trouble, devices, message, trained, tmp_path):
    command = *SAVING, f"backend.devices={devices}"
    run = train(tmp_path / "run", *command, env={"TROUBLE": trouble}, expect=1)
    assert run.summary["status"] == "failed" and message in run.summary["error"]
    assert_same(train(run.path, *command), trained(*command))


@system
def test_a_worker_without_memory_gets_its_own_advice(twinstep):
    output = twinstep(*stranger("dataset.trouble=memory", "dataset.workers=1"), expect=1)
    assert "Lower dataset.workers" in output and "microbatches" not in output


@pytest.mark.parametrize(
    ("error", "helps", "harms"),
    [
        (RuntimeError("CUDA out of memory."), "ema_on_cpu=true", "dataset.workers"),
        (MemoryError(), "dataset.workers", "ema_on_cpu=true"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "mem_gb", "ema_on_cpu=true"),
    ],
)
def test_advice_fits_the_memory_that_ran_out(error, helps, harms):
    message = failures.from_exception(error, 0, 1).message
    assert helps in message and harms not in message


@system
def test_a_damaged_summary_and_cut_metrics_are_named_and_the_run_continues(trained, tmp_path):
    run = train(tmp_path / "run", *SAVING, "run.stop_at=8")
    (run.path / "summary.json").write_bytes(b'{"format_ver\xff')
    lines = (run.path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run.path / "metrics.jsonl").write_text("".join(lines[:5]) + lines[5][:20])
    run = train(run.path, *SAVING)
    assert run.output.count("spare copy") == 1 and "lack steps 6 to 8" in run.output
    assert run.summary["status"] == "finished"
    np.testing.assert_array_equal(run.curve()[-4:], trained(*SAVING).curve()[-4:])


@system
def test_a_fresh_start_that_was_killed_is_continued_or_named(twinstep, tmp_path):
    twinstep(*SAVING)
    twinstep(*SAVING, "run.fresh=true", "run.stop_at=4")
    assert "-2 is unfinished at step 4" in twinstep(*SAVING, "run.fresh=true", "run.stop_at=1")

    # A kill between a new folder's first two files leaves only a summary.
    (third,) = tmp_path.glob("runs/stranger/*-3")
    summary = Run(third).summary | {"status": "queued", "checkpoint": 0, "step": 0, "attempts": []}
    shutil.rmtree(third)
    third.mkdir()
    (third / "summary.json").write_text(json.dumps(summary))
    listed = twinstep("runs")
    assert "finished" in listed and "stopped" in listed
    twinstep(*SAVING)
    assert Run(third).summary["status"] == "finished"
