"""Training on a folder of pictures, with workers, kills and damage."""

import contextlib
import json
import os
import signal

import numpy as np
import psutil
import pytest

from commands import Command, Run, assert_same, toy, train, wait_until
from pictures import noise, noise_folder, write

pytestmark = pytest.mark.system
FOLDER_CLASS = "twinstep.data.images.folder.ImageFolder"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The overrides that choose it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = noise_folder(tmp_path / "pictures")
    return [f"dataset.root={root}", "dataset.image_size=32", "schedule.batch_size=8"]


def toy_on_pictures(*overrides):
    targets = "model._target_=pictures.PictureToy", f"dataset._target_={FOLDER_CLASS}"
    return toy(*targets, *overrides)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def shared_memory(processes):
    maps = (each.path for process in processes for each in process.memory_maps())
    return {path for path in maps if path.startswith("/dev/shm/")}


def test_kills_change_nothing_and_leave_nothing(backend, folder, tmp_path):
    slowly = "schedule.steps=60", "checkpoint.every=7", "model.delay=0.03"
    arguments = toy_on_pictures(*folder, *slowly, f"backend={backend}")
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


def test_mae_resnet_trains_on_class_folders_and_is_evaluated_on_a_flat_one(folder, tmp_path):
    choices = "+experiment=mae_resnet", "dataset=image_folder", "backend=lightning"
    run = train(tmp_path / "run", *choices, *folder, "schedule.steps=10")
    card = json.loads((run.path / "export/model.json").read_text())
    assert card["facts"]["class_names"] == ["cat", "dog"]
    assert run.summary["metrics"]["eval/examples"] == 10

    flat = write(tmp_path / "flat", {f"{n}.png": noise(n) for n in range(13)})
    Command("eval", run.path, f"dataset.root={flat}", "-o", "out", cwd=tmp_path).wait()
    (found,) = (each["metrics"] for each in json.loads((tmp_path / "out/results.json").read_text()))
    assert found["eval/examples"] == 13 and found["eval/recon_loss"] > 0
    assert not {name.partition("/")[2] for name in found} & {"accuracy", "cls_loss", "loss"}


def test_damage_stops_all_ranks_until_it_is_skipped(folder, tmp_path):
    root = write(tmp_path / "pictures", {"train/dog/3.png": b"junk", "val/cat/0.png": b""})
    bad = root / "train/dog/3.png"
    arguments = toy_on_pictures(*folder, "backend=lightning", "schedule.steps=12")
    ranks = "backend.devices=2", "dataset.workers=1"
    stopped = train(tmp_path / "run", *arguments, *ranks, expect=2)
    assert str(bad) in stopped.output and "Traceback" not in stopped.output

    skipping = train(tmp_path / "run", *arguments, *ranks, "dataset.skip_damaged=true")
    metrics = skipping.summary["metrics"]
    assert [metrics[key] for key in ("train/damaged", "eval/damaged", "eval/examples")] == [3, 1, 9]
    alone = train(tmp_path / "alone", *arguments, "dataset.skip_damaged=true")
    assert alone.summary["metrics"]["train/damaged"] == 3
    np.testing.assert_allclose(skipping.curve(), alone.curve(), rtol=1e-4)
