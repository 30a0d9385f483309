"""Kill it anywhere and repeat the command: the result is the same.

TWINSTEP_KILL_TRIALS sets the number of trials for each backend and each kind of data.
"""

import os
import random
import shutil
import signal
import time

import numpy as np
import pytest

from commands import Command, Run, assert_same, toy, train
from with_trainer import PROJECTS

pytestmark = pytest.mark.system
STEPS = 30


USERS = {
    "augmented": ["dataset.train._target_=loading.Jittered", "schedule.batch_size=4"],
    "streamed": ["dataset._target_=loading.streamed", "dataset.kind=Files"],
}
USERS |= {f"{name}-jax": [*words, "backend=jax"] for name, words in USERS.items()}


def arguments(backend):
    """Takes a backend's name for the toy model, or one of `USERS` for a `LightningModule`."""
    if backend in USERS:
        module = "model._target_=habits.Small", "model.dropout=0.2", "model.delay=0.02"
        intervals = "checkpoint.every=3", "log.every=2", f"schedule.steps={STEPS}"
        return [
            f"--config-dir={PROJECTS}",
            *module,
            *intervals,
            *USERS[backend],
            "dataset.workers=2",
        ]
    random_parts = "model.dropout=0.2", "model.across_batch=true", "model.delay=0.01"
    intervals = "checkpoint.every=3", "log.every=2", "eval.every=12"
    schedule = f"schedule.steps={STEPS}"
    return toy(f"backend={backend}", *random_parts, *intervals, schedule, experiment="toy_gan")


def kill_lands(backend, run, target, delay):
    """Starts the command, and kills it `delay` seconds after it has logged the step `target`."""
    command = Command(*arguments(backend), "run.dir=run", cwd=run.path.parent)
    command.wait_for(lambda: run.step >= target and run.path.exists())
    time.sleep(delay)
    command.signal(signal.SIGKILL)
    assert command.wait(expect=None).status in (0, -signal.SIGKILL), command.output
    return not (run.path / "summary.json").exists() or run.summary["status"] != "finished"


def kill_at_random(backend, run, rng):
    """Describes each kill. It returns nothing if the run finished before one of them."""
    kills = []
    for target in sorted(rng.sample(range(-2, STEPS + 1), rng.randint(1, 2))):
        if not kill_lands(backend, run, target, rng.uniform(0, 0.08 if target > 0 else 1.0)):
            shutil.rmtree(run.path)
            return []
        saving = any(run.path.glob("checkpoints.partial/*"))
        kills.append(f"killed {backend} at step {run.step}{' while saving' * saving}")
    return kills


@pytest.mark.parametrize("trial", range(int(os.environ.get("TWINSTEP_KILL_TRIALS", 3))))
def test_sigkill_at_random_moments_changes_nothing(backend, trial, trained, tmp_path):
    assert_kills_change_nothing(backend, trial, trained, tmp_path)


@pytest.mark.parametrize("trial", range(int(os.environ.get("TWINSTEP_KILL_TRIALS", 2))))
@pytest.mark.parametrize("data", USERS)
def test_sigkill_changes_nothing_for_a_users_random_data_in_workers(data, trial, trained, tmp_path):
    assert_kills_change_nothing(data, trial, trained, tmp_path)


def assert_kills_change_nothing(backend, trial, trained, tmp_path):
    rng, run = random.Random(trial), Run(tmp_path / "run")
    kills = next(filter(None, (kill_at_random(backend, run, rng) for _ in range(5))), None)
    assert kills, "Five runs in a row finished before they could be killed."
    print(*kills, sep="\n")
    assert_same(train(run.path, *arguments(backend)), trained(*arguments(backend)))


def test_stops_around_phase_boundaries_change_nothing(backend, trained, tmp_path):
    reference = trained(*arguments(backend))
    (_, thaw), (_, late_start), _ = reference.summary["phases"].values()
    for step in (boundary + offset for boundary in (thaw, late_start) for offset in (-1, 0, 1)):
        run = train(tmp_path / "run", *arguments(backend), f"run.stop_at={step}")
        assert (run.summary["status"], run.summary["step"]) == ("stopped", step)
    assert_same(train(tmp_path / "run", *arguments(backend)), reference)


@pytest.mark.parametrize(("first", "second"), [("jax", "lightning"), ("lightning", "jax")])
def test_mae_resnet_continues_on_the_other_backend(first, second, tmp_path):
    start = "+experiment=mae_resnet", "log.every=1", "schedule.steps=200", f"backend={first}"
    unbroken = train(tmp_path / "a", *start, "run.stop_at=110", "checkpoint.every=100")
    expected = unbroken.curve()[100:]
    moved = train(tmp_path / "a", f"backend={second}", "run.resume_from=100", "run.stop_at=110")
    assert [each["backend"]["name"] for each in moved.summary["attempts"]] == [first, second]
    print(np.abs(moved.curve()[100:] / expected - 1))
    np.testing.assert_allclose(moved.curve()[100:], expected, rtol=5e-3)
