"""Sweeps on this machine, searches, and what trackers record."""

import importlib
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from commands import PROJECT, Command, Run, toy, train, wait_until
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.sweeps.grid import GridSettings, expand, make_trials
from twinstep.sweeps.snapshot import snapshot


def runs(root):
    return [Run(path.parent) for path in sorted(root.glob("runs/*/*/summary.json"))]


def statuses(root):
    return sorted(run.summary["status"] for run in runs(root))


def planned(*arguments):
    return make_trials(Composer([str(PROJECT)]), expand(arguments, GridSettings()))


def test_only_trials_that_would_share_a_folder_get_a_suffix():
    apart = planned("+experiment=toy,toy_gan", "backend=jax,lightning", "seed=range(2)")
    assert len({trial.run for trial in apart}) == 8
    assert not any("_" in trial.run.path.name for trial in apart)
    first, second = (planned("+experiment=toy", "backend.devices=1,2") for _ in range(2))
    assert len({trial.run for trial in first}) == 2
    assert [trial.run for trial in first] == [trial.run for trial in second]


def test_every_trial_is_checked_before_any_starts(tmp_path):
    (tmp_path / "there").write_text("0")
    with pytest.raises(UsageError, match=r"In the trial dataset.file=.*absent"):
        planned("+experiment=toy", f"dataset.file={tmp_path}/there,{tmp_path}/absent")
    with pytest.raises(UsageError, match="must have 1 to 1000"):
        planned("+experiment=toy", "seed=range(5000)")


def test_without_sbatch_the_message_says_so(twinstep, tmp_path):
    output = twinstep(*toy("hydra/launcher=slurm"), env={"PATH": str(tmp_path)}, expect=2)
    assert "needs sbatch" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_two_seeds_on_two_devices_make_two_folders(twinstep, tmp_path):
    twinstep("-m", *toy("backend=lightning", "seed=0,1", "backend.devices=2"))
    assert statuses(tmp_path) == ["finished", "finished"]
    assert len(list(tmp_path.glob("runs/toy/*"))) == 2


@pytest.mark.system
def test_a_killed_sweep_redoes_nothing_and_ignores_later_edits(tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    source = (project / "toy_flax.py").read_text()
    arguments = "-m", f"--config-dir={project}", "+experiment=toy", "seed=0,1,2", "model.delay=0.05"
    command = Command(*arguments, cwd=tmp_path, cold=True)
    command.wait_for(lambda: len(runs(tmp_path)) == 3)
    (project / "toy_flax.py").write_text("raise SystemExit('edited')")
    command.wait_for(lambda: statuses(tmp_path) == ["finished", "queued", "running"])
    command.signal(signal.SIGKILL)
    (project / "toy_flax.py").write_text(source)
    (done,) = (run for run in runs(tmp_path) if run.summary["status"] == "finished")
    summary = done.summary
    output = Command(*arguments, cwd=tmp_path).wait().output
    assert statuses(tmp_path) == ["finished"] * 3
    assert done.summary == summary
    *_, header, _, _, _, _, report = output.splitlines()
    assert header.split()[:4] == ["seed", "status", "step", "train/loss"] and "Report" in report


@pytest.mark.system
def test_cancel_stops_a_local_sweep(twinstep, tmp_path):
    command = Command(
        "-m", *toy("seed=0,1", "model.delay=0.05", "schedule.steps=5000"), cwd=tmp_path
    )
    command.wait_for(lambda: any(run.step for run in runs(tmp_path)))
    twinstep("cancel", *tmp_path.glob("runs/sweeps/*"))
    command.wait(expect=128 + signal.SIGTERM)
    assert statuses(tmp_path) == ["stopped", "stopped"]
    assert sorted(len(run.checkpoints) for run in runs(tmp_path)) == [0, 1]


@pytest.mark.system
def test_a_search_resumes_survives_divergence_and_prunes(tmp_path):
    import optuna

    def search(trials, rates):
        settings = "schedule.steps=200", "eval.every=10", "model.delay=0.01", "eval.variants=[]"
        search = "hydra/sweeper=optuna", f"hydra.sweeper.n_trials={trials}", f"optimizer.lr={rates}"
        return Command(
            "-m", *toy(*search, "hydra.sweeper.startup_trials=1", *settings), cwd=tmp_path
        )

    def study():
        (path,) = tmp_path.glob("runs/sweeps/*/study.log")
        storage = optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(path))
        )
        return optuna.load_study(study_name="twinstep", storage=storage)

    rates = "choice(1e-7,1e-2,1e30)"
    killed = search(1, rates).wait_for(lambda: any(run.step for run in runs(tmp_path)))
    killed.signal(signal.SIGKILL)
    wait_until(lambda: killed.status is not None)
    first = study().trials[0].params
    for rate in ("1e-07", "1e+30"):
        study().enqueue_trial({"optimizer.lr": rate})
    output = search(3, rates).wait().output
    trials = study().trials
    assert trials[0].params == first == {"optimizer.lr": "0.01"}
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED", "FAIL"]
    assert "with optimizer.lr=0.01" in output


def recorded(run):
    """Each attempt's records, as the W&B client wrote them."""
    from wandb.proto.wandb_internal_pb2 import Record

    attempts = []
    for path in sorted(run.path.glob("wandb/offline-*/*.wandb")):
        data, position, records, pending = path.read_bytes(), 7, [], b""
        while position + 7 <= len(data):  # LevelDB's log format, after a header of seven bytes
            if (room := -position % 32768) and room < 7:
                position += room
                continue
            size, kind = (
                int.from_bytes(data[position + 4 : position + 6], "little"),
                data[position + 6],
            )
            pending += data[position + 7 : position + 7 + size]
            position += 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(pending))
                pending = b""
        attempts.append(records)
    return attempts


def of_kind(records, kind):
    return [getattr(each, kind) for each in records if each.HasField(kind)]


def values(items):
    return {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


PICTURE = "+eval.evaluators.dot._target_=toy.Dot"


@pytest.mark.system
def test_wandb_keeps_one_run_across_a_restart(tmp_path):
    secret = "0123456789abcdef" * 2 + "deadbeef"
    tracker = (
        "tracker=wandb",
        "tracker.project=p",
        "tracker.tags=[a,b]",
        "tracker.notes=so; it=goes",
    )
    arguments = toy("backend=lightning", *tracker, PICTURE)
    output = train(tmp_path / "run", *arguments, "run.stop_at=7").output
    assert "offline, because there are no credentials" in output
    assert shlex.split(output.partition("To upload: ")[2].splitlines()[0])[:2] == ["wandb", "sync"]
    run = train(tmp_path / "run", *arguments, env={"WANDB_API_KEY": secret})
    assert "offline, because 127.0.0.1 cannot be reached" in run.output

    first, second = recorded(run)
    begun = [of_kind(attempt, "run")[0] for attempt in (first, second)]
    assert {(each.run_id, each.project, each.notes, *each.tags) for each in begun} == {
        (run.summary["id"], "p", "so; it=goes", "a", "b")
    }
    assert values(begun[0].config.update)["optimizer"]["lr"] == 0.01
    history = [values(each.item) for each in of_kind(first + second, "history")]
    losses = [(row["step"], row["train/loss"]) for row in history if "train/loss" in row]
    assert losses == list(enumerate(run.curve(), 1))
    assert any(key.startswith("eval/dot") for row in history for key in row)
    assert "step" in {each.step_metric for each in of_kind(second, "metric")}
    code = of_kind(second, "artifact")[0].manifest.contents
    assert {"toy_torch.py", "twinstep/training/loop.py"} < {each.path for each in code}
    final = [values(each.update) for each in of_kind(second, "summary")]
    assert {"status": "finished", "eval/loss": run.curve("eval/loss")[-1]}.items() <= {
        key: value for update in final for key, value in update.items()
    }.items()
    assert not any(secret.encode() in p.read_bytes() for p in run.path.rglob("*") if p.is_file())


@pytest.mark.system
def test_one_failure_stops_no_other_trial_and_wandb_hears_the_truth(twinstep, tmp_path):
    grid = "model.fault=null,raise", "tracker=wandb", "hydra.launcher.jobs=2"
    output = twinstep("-m", *toy(*grid), expect=1)
    assert "1 of 2 trials failed" in output
    assert "model.fault=raise: The run failed with ZeroDivisionError" in output
    seen = {run.summary["status"]: recorded(run)[0] for run in runs(tmp_path)}
    codes = {status: of_kind(records, "exit")[0].exit_code for status, records in seen.items()}
    assert codes == {"finished": 0, "failed": 1}
    (sweep,) = tmp_path.glob("runs/sweeps/*")
    assert {of_kind(records, "run")[0].run_group for records in seen.values()} == {sweep.name}


@pytest.mark.system
def test_tensorboard_shows_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    arguments = toy("backend=lightning", "tracker=[tensorboard]", PICTURE)
    train(tmp_path / "run", *arguments, "run.stop_at=7")
    run = train(tmp_path / "run", *arguments, "run.resume_from=4")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("train/loss")] == list(range(1, 21))
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(run.curve())
    assert {"eval/dot", "config", "result"} <= {*events.Tags()["images"], *events.Tags()["tensors"]}


def test_libraries_installed_in_any_folder_stay_out_of_the_copy(tmp_path, monkeypatch):
    """A partial copy, without its compiled parts, would hide the real one from the trials."""
    for name in ("site/wheeled/__init__.py", "project/vendored/__init__.py", "project/mine.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for root, name in (("site", "wheeled"), ("project", "vendored")):
        (info := tmp_path / root / f"{name}-1.0.dist-info").mkdir()
        (info / "RECORD").write_text(f"{name}/__init__.py,,\n")
        monkeypatch.syspath_prepend(tmp_path / root)
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    copy = Path(snapshot(tmp_path / "code", [str(tmp_path / "project")])[0])
    assert (copy / "mine.py").exists()
    assert not (copy / "wheeled").exists() and not (copy / "vendored").exists()
