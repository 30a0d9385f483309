"""Main metrics, best values, means over a key, and following a sweep."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import twinstep
from commands import CHECKOUT, toy, train
from folders import make_run, record
from twinstep.cli.main import run as main
from twinstep.planning.assumptions import LenientComposer
from twinstep.results import watching
from twinstep.results.closing import show_result
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Lock

DIGITS = {
    "train/loss": 0.2, "eval/loss": 0.3, "eval/accuracy": 0.88, "eval/recon_loss": 0.25,
    "eval/mask_ratio": 0.5, "eval_nomask/loss": 0.01, "eval_nomask/accuracy": 0.978,
    "eval_ema/accuracy": 0.89, "eval_ema_nomask/accuracy": 0.975,
}  # fmt: skip


@pytest.fixture
def add(tmp_path):
    def call(name, loss=1.0, *, settings=None, seed=0, lr=0.1, **summary):
        settings = {"seed": seed, "optimizer.lr": lr} | (settings or {})
        summary = {"metrics": {"eval/loss": loss}} | summary
        return make_run(tmp_path / "runs/toy" / name, settings, **summary)

    return call


def cells(table):
    """The lines below a table's title, by column."""
    header, _, *lines = table.strip().split("\n\n")[0].splitlines()[1:]
    names = [name.strip() for name in header.split("   ") if name]
    starts = [f" {header} ".index(f" {name} ") for name in names]
    spans = list(zip(names, starts, [*starts[1:], None], strict=True))
    return [{name: line[start:end].strip() for name, start, end in spans} for line in lines]


def names(folders):
    return [os.path.basename(each) for each in folders]  # noqa: PTH119


def test_make_runs_accuracy_is_the_unmasked_one(runs, add):
    declared = LenientComposer().config(["+experiment=mae_resnet"]).main_metrics
    folder = add("a", settings={"main_metrics": list(declared)}, metrics=DIGITS)
    [line] = cells(runs())
    assert list(line.items())[2] == ("eval_nomask/accuracy", "0.978")
    assert "0.88" not in runs.out
    assert next(iter(twinstep.open_run(folder).main_metrics.values())) == 0.978


def test_a_run_that_declares_nothing_shows_each_variant_of_its_accuracy(runs, add):
    add("a", metrics=DIGITS)
    [line] = cells(runs())
    assert (line["eval/accuracy"], line["eval_nomask/accuracy"]) == ("0.88", "0.978")


@pytest.mark.system
def test_every_shipped_experiment_declares_main_metrics():
    composer = LenientComposer()
    for path in (CHECKOUT / "conf/experiment").glob("*.yaml"):
        assert composer.config([f"+experiment={path.stem}"]).main_metrics, path.stem


def test_a_main_metric_that_was_never_logged_is_named(runs, add, capsys):
    typo = {"main_metrics": ["eval/acuracy"]}
    add("early", settings=typo, status="stopped", metrics={"train/loss": 1.0})
    runs()
    assert not runs.err
    folder = add("done", settings=typo, metrics=DIGITS)
    assert "0.978" in runs()
    show_result(RunFolder(folder))
    for said in (runs.err, capsys.readouterr().err):
        assert "eval/acuracy, which runs/toy/done never logged. Did you mean eval/accuracy?" in said


@pytest.mark.system
def test_main_metrics_lead_a_sweeps_table_and_a_repeated_command_takes_new_ones(twinstep):
    arguments = toy("backend=lightning", "schedule.steps=10", "eval.every=5", "seed=1")
    table = twinstep("-m", *arguments, "main_metrics=[eval_ema/loss,eval/los]")
    header = next(line for line in table.splitlines() if line.endswith("folder"))
    assert header.split()[-3:] == ["step", "eval_ema/loss", "folder"]
    assert "Did you mean eval/loss?" in table and "step 5  eval_ema/loss" in table
    summary = twinstep(*arguments, "main_metrics=[eval/loss]")
    assert summary.splitlines()[2].startswith("eval/loss") and "never logged" not in summary


def test_an_early_stop_is_shown_with_its_best_value_beside_its_last(runs, add, capsys):
    def early(name, last, value, **settings):
        best = {"metric": "eval/loss", "step": 4, "value": value}
        rows = [{"step": 4, "eval/loss": value, "eval/accuracy": 0.75}]
        summary = {"step": 12, "best": best, "rows": rows, "stopped_early": "It got no better."}
        metrics = {"eval/loss": last, "eval/accuracy": 0.5}
        declared = {"main_metrics": ["eval/accuracy"]}
        return add(name, settings=declared, metrics=metrics, **summary, **settings)

    folder, _, _ = early("a", 9.0, 0.25), early("b", 7.0, 0.75, seed=1), early("c", 2, 1, lr=1)
    first = cells(runs("--sort", "best/eval/loss"))[0]
    assert list(first.values())[2:7] == ["finished early", "12/20", "0.5", "9", "0.25 at 4"]
    assert cells(runs("--sort", "eval/loss"))[0]["best/eval/loss"] == "1 at 4"
    [row] = runs("--json", "--where", "best/eval/loss<0.5")
    assert (row["status"], row["stopped_early"]) == ("finished", "It got no better.")
    assert (row["best_step"], twinstep.open_run(folder).best.value) == (4, 0.25)
    group = cells(runs("--seeds", "--sort", "best/eval/loss"))[0]
    assert (group["best/eval/loss"], group["notes"]) == ("0.5 ± 0.35", "2 finished early")
    show_result(RunFolder(folder))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("last   at step 4 (best eval/loss)")
    assert [line.split() for line in lines[2:4]] == [
        ["eval/accuracy", "0.5", "0.75"],
        ["eval/loss", "9", "0.25"],
    ]
    assert lines[-2] == "It got no better." and "step 12 of 20, early" in lines[-1]


def test_a_mean_is_over_any_keys(runs, add):
    for n, (backend, seed, lr) in enumerate(
        (b, s, lr) for b in ("jax", "lightning") for s in (0, 1) for lr in (0.1, 0.2)
    ):
        add(str(n), float(n), seed=seed, lr=lr, settings={"backend.name": backend})

    def means(*flags):
        return [row["metrics"]["eval/loss"]["mean"] for row in runs("--json", *flags)]

    assert means("--seeds") == means("--over", "seed") == [1, 2, 5, 6]
    assert means("--over", "backend") == [2, 3, 4, 5]
    assert means("--over", "optimizer", "--seeds", "--sort", "eval/loss:desc") == [5.5, 1.5]
    assert means("--over", "optimizer.lr", "--where", "seed=1") == [2.5, 6.5]
    table = list(csv.DictReader(io.StringIO(runs("--over=backend", "--seeds", "--csv"))))
    assert [(row["optimizer.lr"], row["eval/loss n"]) for row in table] == [
        ("0.1", "4"),
        ("0.2", "4"),
    ]
    low, _ = twinstep.group_runs(twinstep.find_runs(), ["backend", "seed"])
    assert low.settings == {"optimizer.lr": 0.1} and names(low.finished) == ["0", "2", "4", "6"]
    assert low.results["eval/loss"] == twinstep.Spread(3, pytest.approx((20 / 3) ** 0.5), 4)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("sed", "Did you mean seed?"),
        ("lr", "Did you mean optimizer.lr?"),
        ("eval/loss", "Name a setting"),
        ("experiment", "never averaged"),
    ],
)
def test_a_bad_key_is_named(runs, add, key, said):
    add("a")
    runs("--over", key, expect=2)
    assert said in runs.err
    with pytest.raises(twinstep.UsageError, match=said):
        twinstep.group_runs(twinstep.find_runs(), key)


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ({}, {"backend.devices": 2, "log.every": 7, "main_metrics": ["eval/loss"]}, True),
        ({}, {"backend.reshard": True, "schedule.rounding": "nearest"}, True),  # newer keys
        ({"dataset.seed": 0}, {"dataset.seed": 1}, True),
        ({"dataset.random_state": 0}, {"dataset.random_state": 1}, True),
        ({"model.depth": 0}, {"model.depth": 1}, False),
        ({}, {"schedule.rounding": "none"}, False),
        ({}, {"run.experiment": "other"}, False),
        ({}, {"backend.precision": "bf16"}, False),
        ({}, {"eval.samples": 10}, False),
    ],
)
def test_only_like_runs_are_grouped(runs, add, first, second, alike):
    add("a", settings=first), add("b", seed=1, settings=second)
    assert [row["seeds"] for row in runs("--seeds", "--json")] == (
        [[0, 1]] if alike else [[0], [1]]
    )


def test_runs_that_an_interval_steers_are_alike_only_if_it_is_the_same(runs, add):
    for seed, every in enumerate((5, 10)):
        folder = add(str(seed), seed=seed, settings={"eval.every": every})
    assert len(runs("--seeds", "--json")) == 1
    change(folder, settings={"eval.every": 10})  # as a run with early_stop records it
    assert len(runs("--seeds", "--json")) == 2


def test_the_folders_of_two_releases_differ_in_no_key_that_was_added(runs):
    rows = runs("--json", str(CHECKOUT / "tests/formats"))
    assert len(rows) >= 4 and all(list(row["settings"]) == ["backend.name"] for row in rows)


def test_a_sweep_over_a_key_that_is_no_training_setting_keeps_its_lines(runs, add):
    for seed, count in [(0, 1), (1, 1), (0, 2), (1, 2)]:
        add(f"{count}-{seed}", seed=seed, settings={"backend.microbatches": count})
    lines = cells(runs("--seeds"))
    assert [(each["backend.microbatches"], each["seeds"]) for each in lines] == [
        ("1", "2"),
        ("2", "2"),
    ]


def test_no_run_leaves_a_mean_in_silence(runs, add):
    add("0", 50.0), add("0-2", 1.0), add("1", 3.0, seed=1)
    add("failed", 70.0, seed=2, status="failed"), add("cut", 80.0, seed=3, status="stopped")
    add("debug", 90.0, seed=4, settings={"debug": "fast"})
    add("lucky", 0.1, lr=1), add("nan", None, seed=1, lr=1), add("lost", lr=9, status="failed")
    lines = cells(runs("--seeds", "--sort", "eval/loss"))
    assert [list(line.values()) for line in lines] == [
        ["0.1", "2 of 4", "2 ± 1.4 (n=2)", "failed: seed=2; stopped: seed=3"],
        ["9", "0 of 1", "", "failed: seed=0"],
        ["1", "2", "not finite", "diverged: seed=1"],
    ]
    assert all(f"runs/toy/{name}." in runs.err for name in ("0", "debug", "nan"))
    rows, groups = runs("--seeds", "--json"), twinstep.group_runs(twinstep.find_runs())
    for kind, expected in {
        "failed": ["failed", "lost"], "diverged": ["nan"], "unfinished": ["cut"], "repeats": ["0"]
    }.items():  # fmt: skip
        assert names(each for row in rows for each in row[kind]) == expected
        assert names(each for group in groups for each in getattr(group, kind)) == expected
    assert cells(runs("--where", "diverged=true"))[0]["status"] == "finished, diverged"


def test_a_window_without_a_finite_step_logs_null(tmp_path):
    poisoned = "model.poisoned=[1,4,5]", "schedule.steps=6", "log.every=2"
    run = train(tmp_path / "run", *toy("backend=lightning", *poisoned))
    assert np.isfinite(run.curve()).tolist() == [True, True, False]
    assert run.summary["metrics"]["train/loss"] is None
    [group] = twinstep.group_runs([run.path])
    assert group.results["train/loss"] is None and names(group.diverged) == ["run"]


def test_a_seed_that_failed_by_diverging_leaves_its_group_without_a_mean(runs, add):
    error = "The loss or its gradient was not finite 10 times in a row, up to step 12."
    add("lucky", 0.1), add("burst", 0.2, seed=1, status="failed", error=error), add("slow", lr=0.01)
    assert [list(line.values()) for line in cells(runs("--seeds", "--sort", "eval/loss"))] == [
        ["0.01", "1", "1", ""],
        ["0.1", "1 of 2", "diverged", "diverged: seed=1"],
    ]
    assert "without a mean: runs/toy/burst." in runs.err and "1 failed" not in runs.err


def test_the_newest_record_of_each_split_is_shown_with_its_step(runs, add):
    declared, best = {"main_metrics": ["eval_nomask/accuracy"]}, {"metric": "eval/loss"}
    first, second = (add(str(n), seed=n, settings=declared, metrics=DIGITS) for n in (0, 1))
    record(first, 20, {"test_nomask/accuracy": 0.1})
    record(first, 8, {"test/accuracy": 0.2, "test_nomask/accuracy": 0.9}, best=best)
    record(first, 4, {"train/loss": 7.0}, split="train")
    name = "recorded/test_nomask/accuracy"
    line, untested = cells(runs())
    assert list(line)[3:-1] == ["eval_nomask/accuracy", name, "recorded/train/loss"]
    assert (line[name], untested[name], runs.err) == ("0.9 at 8", "", "")
    [row] = runs("--json", "--where", f"{name}>0.5")
    assert row["metrics"]["train/loss"] == 0.2 and row["recorded_steps"] == {"test": 8, "train": 4}
    assert cells(runs("--seeds"))[0][name] == "0.9 (n=1) at best step"
    runs("--sort", "test/accuracy", expect=2)
    assert "Did you mean recorded/test/accuracy?" in runs.err

    record(second, 12, {"test_nomask/accuracy": 0.7}, best=best)
    assert cells(runs("--seeds"))[0][name] == "0.8 ± 0.14 at best step"
    newest = record(second, 20, {"test_nomask/accuracy": 0.7}, overrides=["eval.samples=5"])
    assert cells(runs("--seeds"))[0][name] == "0.8 ± 0.14 at mixed steps"
    assert "evaluated with eval.samples=5 in runs/toy/1." in runs.err

    for damage in ("{", "{}"):
        newest.write_text(damage)
        _, line = cells(runs())
        assert (line["status"], line[name]) == ("finished", "") and "is damaged" in runs.err


def test_a_setting_that_copies_the_seed_under_another_name_is_pointed_out(runs, add):
    for seed in (0, 1):
        add(str(seed), seed=seed, settings={"model.luck": seed})
    assert len(runs("--seeds", "--json")) == 2 and "add --over model.luck." in runs.err
    assert len(runs("--seeds", "--over", "model.luck", "--json")) == 1 and not runs.err


def test_a_filter_on_results_does_not_drop_a_seed_in_silence(runs, add, capsys):
    add("lucky", 0.1), add("nan", None, seed=1), add("poor", 5.0, lr=1)
    runs("--seeds", "--where", "seed=0")
    assert not runs.err
    said = "the means leave out runs/toy/nan."
    assert len(runs("--seeds", "--json", "--where", "eval/loss<1")) == 1 and said in runs.err
    assert main(["report", "runs", "--where", "diverged=false"]) == 0
    assert said in capsys.readouterr().err and said in Path("report.html").read_text()


def test_a_run_that_went_wrong_does_not_lead_a_ranking(runs, add):
    add("failed", 0.1, status="failed"), add("good", 0.5, seed=1)
    rows = runs("--json", "--sort", "eval/loss")
    assert names(row["folder"] for row in rows) == ["good", "failed"]


@pytest.fixture
def between_looks(monkeypatch):
    """Advances a generator by a step whenever `--watch` would wait."""

    def call(events):
        monkeypatch.setattr(watching.time, "sleep", lambda seconds: next(events))

    return call


def change(folder, **changes):
    path = folder / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("flags", [[], ["--seeds"]])
def test_watching_waits_for_a_sweep_and_follows_it_to_its_end(
    runs, add, tmp_path, between_looks, flags
):
    def sweep():
        (folder := tmp_path / "runs/sweeps/toy-1").mkdir(parents=True)
        waiting = {"settings": {"run.root": str(tmp_path / "runs")}, "metrics": {}, "step": 0}
        with Lock(folder):
            a, b = (add(str(n), seed=n, status="queued", **waiting) for n in (0, 1))
            record = {"format_version": 1, "runs": {str(a): {}, str(b): {}}}
            (folder / "sweep.json").write_text(json.dumps(record))
            with Lock(a):
                change(a, status="running", step=5, metrics={"train/loss": 0.75})
                yield
            change(a, status="finished", step=20, metrics={"eval/loss": 2.5})
            change(b, status="failed")
            yield  # A search has no active trial while it chooses the next.
            add("late", 0.5, seed=2)
        yield

    between_looks(sweep())
    waiting, going, idle = runs("--watch", "--sort=eval/loss", *flags).split("Ctrl-C")[:3]
    assert "Waiting for runs in" in waiting and going.endswith("1 queued, 1 running. ")
    assert all(each in idle for each in ("5/20 (25%)", "0.75", "queued", "logged eval/loss yet"))
    assert runs.out.endswith(runs("--sort=eval/loss", *flags))


def test_watching_for_json_prints_only_the_end(runs, add, between_looks):
    def run():
        with Lock(folder := add("a", status="running")):
            yield
        change(folder, status="finished")
        yield

    between_looks(run())
    assert [row["status"] for row in runs("--watch", "--json")] == ["finished"]
    assert "1 running" in runs.err


def test_watching_refuses_a_wrong_setting_at_once(runs, add, between_looks):
    between_looks(iter([]))
    with Lock(add("a", status="running")):
        runs("--watch", "--where", "sed=1", expect=2)
    assert "Did you mean seed?" in runs.err


@pytest.mark.system
def test_on_a_terminal_the_table_is_redrawn_until_ctrl_c(add, tmp_path):
    def read_until(text, seen=b""):
        while text not in seen:
            seen += os.read(screen, 4096)
        return seen

    screen, end = pty.openpty()
    with Lock(folder := add("a", status="running", step=5)):
        process = subprocess.Popen(
            [sys.executable, "-m", "twinstep", "runs", "--watch"],
            cwd=tmp_path,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"},
            stdout=end,
            stderr=end,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(end)
        try:
            read_until(b"5/20 (25%)")
            with RunFolder(folder).editing() as state:
                state.step = 10
            assert b"\x1b[2K" in read_until(b"10/20 (50%)")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert b"Traceback" not in read_until(b"\x1b[?25h")  # the cursor is back
    os.close(screen)
