import csv
import io
import json
import os
import subprocess
import sys
import time

import pytest

from commands import Command, Run, toy
from folders import make_run
from twinstep.results.main_metrics import headline
from twinstep.runs.lock import Lock


@pytest.fixture
def grid(tmp_path):
    for lr, losses in {0.1: (1.0, 2.0, 3.0), 0.001: (0.5, 0.7, 0.6)}.items():
        for seed, loss in enumerate(losses):
            settings = {"optimizer.lr": lr, "seed": seed}
            make_run(tmp_path / f"runs/toy/{lr}-{seed}", settings, metrics={"eval/loss": loss})


def statuses(rows):
    return {row["folder"].rpartition("/")[2]: row["status"] for row in rows}


def test_only_the_settings_that_differ_are_shown(runs, grid):
    assert runs().splitlines()[1].split() == [
        "seed", "optimizer.lr", "status", "step", "eval/loss", "folder"
    ]  # fmt: skip
    assert [row["settings"] for row in runs("--json", "--where", "seed=1")] == [
        {"optimizer.lr": 0.001},
        {"optimizer.lr": 0.1},
    ]


@pytest.mark.parametrize(
    ("conditions", "losses"),
    [
        (["optimizer.lr=1e-3"], [0.7, 0.6, 0.5]),
        (["eval/loss>=2"], [3.0, 2.0]),
        (["seed=0,2", "optimizer.lr!=0.1"], [0.6, 0.5]),
        (["folder=*0.1-1", "backend=jax", "optimizer.betas=[0.9, 0.95]"], [2.0]),
        (["status=failed"], []),
        (["started>2027-01"], []),
    ],
)
def test_filtering_and_sorting(runs, grid, conditions, losses):
    rows = runs("--json", "--sort", "eval/loss:desc", *(f"--where={c}" for c in conditions))
    assert [row["metrics"]["eval/loss"] for row in rows] == losses


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--where", "optimiser.lr=1"], "Did you mean optimizer.lr?"),
        (["--where", "seed"], "KEY=VALUE"),
        (["--where", "seed>few"], "a number"),
        (["--sort", "eval/los"], "Did you mean eval/loss?"),
        (["--metric", "accuracy"], "no run has accuracy"),
        (["nowhere"], "is not a folder"),
    ],
)
def test_a_bad_question_is_named(runs, grid, arguments, said):
    runs(*arguments, expect=2)
    assert said in runs.err


def test_the_spread_over_seeds_is_of_finished_runs(runs, grid, tmp_path):
    unfinished = {"optimizer.lr": 0.1, "seed": 3}
    make_run(tmp_path / "runs/toy/cut", unfinished, status="stopped", metrics={"eval/loss": 99})
    assert "2 ± 1" in runs("--seeds") and "leaves out 1 stopped" in runs.err
    best, worst = runs("--seeds", "--json", "--sort", "eval/loss")
    assert best["metrics"]["eval/loss"] == pytest.approx({"mean": 0.6, "std": 0.1, "n": 3})
    assert (worst["settings"], worst["seeds"]) == ({"optimizer.lr": 0.1}, [0, 1, 2])
    table = list(csv.DictReader(io.StringIO(runs("--seeds", "--csv"))))
    assert [row["eval/loss std"] for row in table][1] == "1.0"


def test_a_seed_that_diverged_leaves_no_mean(runs, grid, tmp_path):
    make_run(
        tmp_path / "runs/toy/nan", {"optimizer.lr": 0.1, "seed": 3}, metrics={"eval/loss": None}
    )
    assert (
        runs("--seeds", "--json", "--where", "optimizer.lr=0.1")[0]["metrics"]["eval/loss"] is None
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", b'{"format_version": 1, "sta'),
        ("summary.json", b'{"format_version": 1, "status": "finished", "step": "x"}'),
        ("summary.json", b'{"format_version": 1, "status": "failed", "step": 1, "metrics": [1]}'),
        ("summary.json", b'{"format_version": 99}'),
        ("summary.json", None),
        ("config.yaml", b"\xff\x00{"),
        ("config.yaml", b"a: !!python/object/apply:os.getcwd []"),
        ("config.yaml", b""),
        ("config.yaml", None),
    ],
)
def test_a_damaged_folder_is_flagged_and_hides_no_other(runs, grid, tmp_path, name, content):
    path = make_run(tmp_path / "runs/toy/0-broken") / name
    path.unlink() if content is None else path.write_bytes(content)
    found = statuses(runs("--json"))
    assert found.pop("0-broken") == "damaged" and list(found.values()) == ["finished"] * 6
    assert "damaged" in runs("--sort", "eval/loss") and "0-broken" in runs.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_reads_the_same(runs, grid, tmp_path, encoding):
    before, path = runs("--json"), tmp_path / "runs/toy/0.1-0/config.yaml"
    path.write_text(f"# a note\n---\n{path.read_text()}", encoding, newline="\r\n")
    assert runs("--json") == before


@pytest.mark.system
def test_a_killed_run_is_dead(runs, tmp_path):
    run = Run(tmp_path / "runs/victim")
    slow = toy("backend=lightning", "model.delay=0.1", "schedule.steps=5000", f"run.dir={run.path}")
    command = Command(*slow, cwd=tmp_path)
    try:
        command.wait_for(lambda: run.step > 0)
        assert statuses(runs("--json")) == {"victim": "running"}
    finally:
        command.signal(9)
    command.wait(expect=None)
    assert run.summary["status"] == "running" and statuses(runs("--json")) == {"victim": "dead"}


def test_another_machines_run_lives_while_its_heart_beats(runs, tmp_path):
    for name, age in {"fresh": 1, "stale": 600}.items():
        lock, then = (
            make_run(tmp_path / "runs" / name, status="running") / ".lock",
            time.time() - age,
        )
        lock.write_text(json.dumps({"host": "elsewhere", "pid": 1, "beat": then}))
        os.utime(lock, (then, then))
    assert statuses(runs("--json")) == {"fresh": "running", "stale": "dead"}


def test_a_queued_run_lives_while_slurm_or_its_sweep_has_it(runs, tmp_path, monkeypatch):
    root = tmp_path / "runs"
    for name, job in {"listed": "7_0", "gone": "6", "local": None}.items():
        make_run(root / "toy" / name, {"run.root": str(root)}, status="queued", job=job)
    (sweep := root / "sweeps/toy-1").mkdir(parents=True)
    record = {"format_version": 1, "runs": {str(root / "toy/local"): {}}}
    (sweep / "sweep.json").write_text(json.dumps(record))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert statuses(runs("--json")) == {"listed": "queued", "gone": "queued", "local": "dead"}
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 7_0 PENDING\n")
    (tmp_path / "squeue").chmod(0o755)
    with Lock(sweep):
        assert statuses(runs("--json")) == {"listed": "queued", "gone": "dead", "local": "queued"}
    root.rename(tmp_path / "moved")
    assert list(statuses(runs("--json", "moved/sweeps/toy-1"))) == ["local"]


def test_the_parts_of_a_metric_crowd_out_no_other_metric():
    names = ["eval/bits", *(f"eval/bits_{n}" for n in range(9)), "eval/loss", "eval/peak_ratio"]
    assert headline(names)[:4] == ["eval/loss", "eval/bits", "eval/peak_ratio", "eval/bits_0"]


def test_text_stays_text(runs, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "\x1b[2Jtwo\nlines, [bold]"]
    for n, note in enumerate(notes):
        make_run(tmp_path / f"runs/{n}", {"model.note": note}, metrics={"=metric": -1.5})
    table = list(csv.DictReader(io.StringIO(runs("--csv"))))
    assert [row["model.note"] for row in table] == ["'=1+1", "'@SUM(A1)", notes[2]]
    assert table[0]["'=metric"] == "-1.5"
    assert r"\x1b[2Jtwo\nlines, [bold]" in runs()


def test_listing_imports_no_framework_and_writes_nothing(grid, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    make_run(tmp_path / "runs/toy/dead", status="running")
    (tmp_path / "runs/circle").symlink_to(tmp_path / "runs")
    before, command = state(), [sys.executable, "-X", "importtime", "-m", "twinstep", "runs"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "yaml" in imported and not imported & {"jax", "torch", "lightning", "hydra"}
    assert result.stdout.count("finished") == 6 and state() == before
