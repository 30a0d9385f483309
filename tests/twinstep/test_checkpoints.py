"""Damage, retention, full disks, exports and `init_from`."""

import json
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from commands import CHECKOUT, PROJECT, Run, assert_same, toy, train
from twinstep.config.schema import CheckpointConfig
from twinstep.contracts.ranks import World
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.runs import checkpoints
from twinstep.runs.checkpoint_files import describe
from twinstep.runs.folder import RunFolder
from twinstep.runs.storage import check_writable
from twinstep.training.saver import kept

TORCH = toy("backend=lightning")


@pytest.fixture
def stopped(trained, tmp_path):
    """A copy of a run that has checkpoints at steps 12 and 15."""

    def copy(backend="lightning"):
        run = trained(*toy(f"backend={backend}", "run.stop_at=15"))
        return Run(shutil.copytree(run.path, tmp_path / "run"))

    return copy


def largest(checkpoint):
    found = (path for path in checkpoint.glob("state/**/*") if path.is_file())
    return max(found, key=lambda path: path.stat().st_size)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-len(data) // 20] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda checkpoint: (p := largest(checkpoint)).write_bytes(p.read_bytes()[:-9]),
    "flipped": lambda checkpoint: flip(largest(checkpoint)),
    "manifest": lambda checkpoint: flip(checkpoint / "manifest.json"),
}


@pytest.mark.system
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(backend, damage, stopped, trained):
    run = stopped(backend)
    DAMAGE[damage](run.path / "checkpoints/15")
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 16, "train/lo')
    output = train(run.path, *toy(f"backend={backend}")).output
    assert "Warning: The checkpoint at step 15 is damaged" in output
    assert "from step 12" in output
    assert_same(run, trained(*toy(f"backend={backend}")))


def test_with_no_readable_checkpoint_the_run_never_restarts(stopped):
    run = stopped()
    rows = run.rows
    for step in run.checkpoints:
        flip(largest(run.path / f"checkpoints/{step}"))
    assert "no readable checkpoint" in train(run.path, *TORCH, expect=2).output
    assert run.checkpoints == [12, 15]
    shutil.rmtree(run.path / "checkpoints")
    assert "no readable checkpoint" in train(run.path, *TORCH, expect=2).output
    assert run.rows == rows


@pytest.mark.parametrize("file", ["summary.json", "checkpoints/15/manifest.json"])
def test_a_newer_format_is_refused(file, stopped):
    path = stopped().path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    run = train(path.parents[file.count("/")], *TORCH, expect=2)
    assert "format version 99, newer than" in run.output


@pytest.mark.system
def test_a_full_disk_keeps_the_earlier_checkpoint(backend, trained, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=False
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        arguments = toy(f"backend={backend}", f"checkpoint.dir={disk}")
        run = train(tmp_path / "run", *arguments, "run.stop_at=4")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 4096))
        output = train(run.path, *arguments, expect=1).output
        assert "step 12 could not be saved" in output
        assert "the disk is full" in output
        assert "Traceback" not in output
        (disk / "filler").unlink()
        assert "from step 4" in train(run.path, *arguments).output
        assert_same(run, trained(*toy(f"backend={backend}")))
    finally:
        subprocess.run(["umount", disk], check=True)


def test_each_rank_hashes_its_own_files_and_rank_0_waits_for_them(tmp_path, monkeypatch):
    run = RunFolder(shutil.copytree(CHECKOUT / "tests/formats/2/jax", tmp_path / "run"))
    first, second = (checkpoints.FolderStore(run, World(rank, 2)) for rank in (0, 1))
    whole, hashed = first.all()[15], []
    shutil.copytree(whole.path / "state", first.staging(16) / "state")

    def recording(path):
        hashed.append((threading.current_thread().name, str(path.relative_to(first.staging(16)))))
        return describe(path)

    monkeypatch.setattr(checkpoints, "describe", recording)
    shapes = {name: each.shape for name, each in whole.state().items()}
    arguments = 16, whole.manifest(), shapes, "d/"
    rank_0 = threading.Thread(target=first.publish, args=arguments, name="0", daemon=True)
    rank_0.start()
    rank_0.join(0.3)
    assert 16 not in first.all()
    second.hand_in(16, "ocdbt.process_0/")
    rank_0.join(60)
    listed = first.all()[16].manifest()["files"]
    assert listed == whole.manifest()["files"]
    assert sorted(name for _, name in hashed) == sorted(listed)
    assert all((thread != "0") == ("ocdbt.process_0/" in name) for thread, name in hashed)


def test_a_place_for_checkpoints_is_checked_without_a_trace(tmp_path, monkeypatch):
    check_writable(str(tmp_path / "new/folder"))
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot be written: Not a directory"):
        check_writable(str(tmp_path / "file/folder"))
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UsageError, match=r"s3fs is not installed.*extra s3.*pip install 's3fs>="):
        check_writable("s3://bucket")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {50, 60}),
        ({"keep_last": None}, {10, 20, 30, 40, 50, 60}),
        ({"keep_last": 1, "keep_every": 20}, {20, 40, 60}),
        ({"keep_last": 1, "keep_phase_ends": True}, {10, 60}),
    ],
)
def test_retention(settings, expected):
    assert kept(range(10, 70, 10), CheckpointConfig(**settings), [10, 60], None) == expected


def test_the_best_checkpoint_outlives_newer_ones(tmp_path):
    best = "checkpoint={keep_last:1,keep_best:eval/loss,best_is:max}"
    run = train(tmp_path / "run", *TORCH, best, "eval.every=3")
    assert run.curve("eval/loss").argmax() == 0
    assert run.checkpoints == [3, 20]


def test_saves_follow_the_clock_and_precede_long_evaluations(tmp_path):
    keep = "checkpoint.keep_last=null"
    timed = train(tmp_path / "a", *TORCH, keep, "checkpoint.every_minutes=0", "run.stop_at=3")
    assert timed.checkpoints == [1, 2, 3]
    slow = train(tmp_path / "b", *TORCH, keep, "checkpoint.before_eval_seconds=0", "eval.every=7")
    assert slow.checkpoints == [4, 7, 12, 14, 20]


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_whole(can_swap, tmp_path, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").touch()
    files.replace_folder(tmp_path / "new", tmp_path / "old")
    assert [str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*")] == ["old", "old/new.txt"]


@pytest.mark.system
def test_an_export_of_any_step_outlives_its_run(backend, stopped, twinstep, tmp_path):
    run = stopped(backend)
    twinstep("export", run.path, "-o", "newest")
    twinstep("export", run.path, "-o", "earlier", "--step", "12")
    assert "only: 15, 12" in twinstep("export", run.path, "-o", "x", "--step", "3", expect=2)
    assert "something other than an export" in twinstep("export", run.path, "-o", ".", expect=2)
    np.testing.assert_equal(load_file(tmp_path / "newest/ema.safetensors"), run.weights("ema"))
    assert json.loads((tmp_path / "earlier/model.json").read_text())["step"] == 12
    shutil.rmtree(run.path)

    still = "optimizer.lr=0", "run.stop_at=1", "init_from=earlier"
    for kind, word, choice in [("ema", "EMA", "auto"), ("model", "raw", "raw")]:
        new = train(tmp_path / kind, *toy(f"backend={backend}", *still, f"init.weights={choice}"))
        assert f"Took the {word} weights" in new.output
        expected = load_file(tmp_path / f"earlier/{kind}.safetensors")
        np.testing.assert_equal((new.weights(), new.weights("ema")), (expected, expected))


def test_init_from_names_every_gap_and_takes_renames_and_skips(trained, tmp_path):
    weights = trained(*TORCH).weights()
    theirs = {name.replace("stem.", "net.first."): each for name, each in weights.items()}
    save_file(theirs | {"head.bias": np.zeros(2, np.float32)}, tmp_path / "theirs.safetensors")
    arguments = *TORCH, "init_from=theirs.safetensors", "optimizer.lr=0", "run.stop_at=1"
    output = train(tmp_path / "run", *arguments, expect=2).output
    assert "missing: stem.weight" in output
    assert "mis-shaped: head.bias is (2,) there and (5,) here" in output
    assert not (tmp_path / "run").exists()

    run = train(tmp_path / "run", *arguments, "init.rename={net.first:stem}", "init.skip=[head]")
    np.testing.assert_equal(run.weights()["stem.weight"], weights["stem.weight"])
    assert not np.array_equal(run.weights()["head.weight"], weights["head.weight"])
    log = (run.path / "logs/rank-0.log").read_text()
    assert log.count("init_from loaded: ") == len(weights) - 2
    (tmp_path / "theirs.safetensors").unlink()
    assert "from step 1" in train(run.path, f"--config-dir={PROJECT}").output


@pytest.mark.system
def test_a_needed_experiment_runs_first_and_only_once(twinstep, tmp_path):
    needs = "+needs.first={experiment:toy_gan}", "init_from=needs://first"
    assert "Took the EMA weights of runs/toy_gan" in twinstep(*TORCH, *needs)
    twinstep(*TORCH, *needs, "seed=1")
    (first,) = map(Run, tmp_path.glob("runs/toy_gan/*"))
    assert len(first.summary["attempts"]) == 1
    assert len(list(tmp_path.glob("runs/toy/*"))) == 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.system
@pytest.mark.parametrize("target", ["trap.Model", "twinstep.host.slurm.cancel", "os.system"])
def test_someone_elses_run_runs_none_of_their_code(target, stopped, twinstep, tmp_path):
    run, sprung = stopped(), tmp_path / "sprung"
    for folder in (run.path, tmp_path):
        (folder / "trap.py").write_text(f"open({str(sprung)!r}, 'w')")
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["model"] = {"_target_": target}
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "weights.pt").write_bytes(pickle.dumps(Trap(sprung)))
    env = {"PYTHONPATH": str(tmp_path)}

    twinstep("export", run.path, "-o", "out", env=env, cold=True)
    output = twinstep(f"run.dir={run.path}", "run.trust=toy", env=env, cold=True, expect=2)
    assert f"names {target}" in output
    assert "loads safely" in twinstep(*TORCH, "init_from=weights.pt", expect=2)
    assert not sprung.exists()


def test_a_stored_config_calls_no_resolver(stopped):
    run = stopped()
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["model"]["note"] = "${oc.env:HOME}"
    (run.path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    train(run.path, f"--config-dir={PROJECT}", "run.accept_changes=true")
    assert (
        yaml.safe_load((run.path / "config.yaml").read_text())["model"]["note"] == "${oc.env:HOME}"
    )
