"""Training on a folder of pictures, with workers, kills and damage."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from commands import Command, Run, assert_same, train, wait_until
from pictures import noise_folder, write

pytestmark = pytest.mark.system


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return [
        "+experiment=mae_resnet",
        "dataset=image_folder",
        f"dataset.root={noise_folder(tmp_path / 'pictures')}",
        "dataset.image_size=16",
        "model.base_channels=4",
        "schedule.batch_size=8",
        "eval.variants=[]",
        "log.every=1",
    ]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def shared_memory(processes):
    maps = (each.path for process in processes for each in process.memory_maps())
    return {path for path in maps if path.startswith("/dev/shm/")}


def test_kills_change_nothing_and_leave_nothing(backend, arguments, tmp_path):
    arguments += [f"backend={backend}", "schedule.steps=60", "checkpoint.every=7"]
    reference, run = train(tmp_path / "reference", *arguments), Run(tmp_path / "run")
    stops = [(10, os.kill, signal.SIGKILL, 2), (25, os.killpg, signal.SIGTERM, 1)]
    for step, send, number, workers in stops:
        command = Command(*arguments, f"dataset.workers={workers}", "run.dir=run", cwd=tmp_path)
        command.wait_for(lambda: run.step >= step)  # noqa: B023
        children = psutil.Process(command.pid).children(recursive=True)
        loaders = [each for each in children if "twinstep.data.workers" in str(each.cmdline())]
        assert len(loaders) == workers and not shared_memory(loaders)
        send(command.pid, number)
        command.wait(expect=-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: all(map(is_gone, children)), timeout=10)  # noqa: B023
    assert_same(train(run.path, *arguments, "dataset.workers=2"), reference)
    card = json.loads((run.path / "export/model.json").read_text())
    assert card["facts"]["class_names"] == ["cat", "dog"]


def test_damage_stops_all_ranks_until_it_is_skipped(arguments, tmp_path):
    bad = Path(write(tmp_path / "pictures", {"train/dog/3.png": b"junk"}), "train/dog/3.png")
    write(tmp_path / "pictures", {"val/cat/0.png": b""})
    arguments += ["backend=lightning", "schedule.steps=12", "optimizer=sgd", "optimizer.lr=1e-4"]
    ranks = "backend.devices=2", "dataset.workers=1"
    stopped = train(tmp_path / "run", *arguments, *ranks, expect=2)
    assert str(bad) in stopped.output and "Traceback" not in stopped.output

    skipping = train(tmp_path / "run", *arguments, *ranks, "dataset.skip_damaged=true")
    metrics = skipping.summary["metrics"]
    assert [metrics[key] for key in ("train/damaged", "eval/damaged", "eval/examples")] == [3, 1, 9]
    alone = train(tmp_path / "alone", *arguments, "dataset.skip_damaged=true")
    assert_same(skipping, alone, tolerance=1e-3)
