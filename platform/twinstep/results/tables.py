"""Words the cells of the tables of `runs` and of sweeps, and the warnings that go below them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from twinstep import terminal
from twinstep.errors import listing, suggest
from twinstep.results.comparison import (
    Group,
    copies,
    grouped,
    main_metrics,
    recorded_metrics,
    result_names,
)
from twinstep.results.records import BEST, DAMAGED, Record
from twinstep.runs.folder import RunFolder

Cells = dict[str, Any]
"""Holds one line of a table, by column."""

NOT_FINITE = "not finite"


def columns(records: Sequence[Record], wanted: Sequence[str] = ()) -> list[str]:
    """Lists the main metrics and then those `wanted`, with any best value beside the last.

    What `eval --split` has recorded comes after them.
    """
    logged = result_names(records)
    tracked = [name.removeprefix(BEST) for name in logged if name.startswith(BEST)]
    live = ["train/loss"] if any(record.status == "running" for record in records) else []
    names = [*main_metrics(records), *wanted, *tracked, *live, *recorded_metrics(records)]
    paired = (each for name in names for each in (name.removeprefix(BEST), BEST + name))
    return [name for name in dict.fromkeys(paired) if name in logged]


def run_cells(record: Record, metrics: Sequence[str], status: str = "") -> Cells:
    """Words a run's status, progress, results and folder. `status` replaces its own."""
    if not status:
        status = "finished early" if record.stopped_early else record.status
        status += ", diverged" if record.diverged else ""
    return {
        "status": status + ("*" if record.code_changed else ""),
        "step": _progress(record),
        **{name: _result(record, name) for name in metrics},
        "folder": str(record.run),
    }


def _progress(record: Record) -> str | int | None:
    if not record.steps or record.step is None:
        return record.step
    share = f" ({100 * record.step // record.steps}%)" if record.active else ""
    return f"{record.step}/{record.steps}{share}"


def _result(record: Record, name: str) -> str:
    if (value := record.results.get(name)) is None:
        return NOT_FINITE if name in record.results else ""
    at = f" at {record.result_steps[name]}" if name in record.result_steps else ""
    return terminal.cell(value) + at


def group_cells(group: Group, metrics: Sequence[str]) -> Cells:
    """Words how many of a group's runs count, their spreads, and what became of the others."""
    counted, early = len(group.finished), [each for each in group.finished if each.stopped_early]
    count = f"{counted}" if counted == len(group.records) else f"{counted} of {len(group.records)}"
    mark = "*" if any(record.code_changed for record in group.finished) else ""
    notable = {"diverged": group.diverged, "failed": [r for r in group.failed if not r.diverged]}
    for record in group.unfinished:
        notable.setdefault(record.status, []).append(record)
    notes = [
        f"{word}: {listing(map(group.label, runs), 4)}" for word, runs in notable.items() if runs
    ]
    notes += [f"{len(early)} finished early"] if early else []
    return {
        "seeds" if group.over == ("seed",) else "runs": count + mark,
        **{name: _plus_minus(group, name) for name in metrics},
        "notes": "; ".join(notes),
    }


def _plus_minus(group: Group, name: str) -> str:
    if not (spread := group.spread(name)):
        return group.why_no_mean(name)
    deviation = "" if spread.std is None else f" ± {spread.std:.2g}"
    fewer = f" (n={spread.n})" if spread.n < len(group.records) else ""
    at = f" at {group.recorded_at[name]}" if name in group.recorded_at else ""
    return f"{spread.mean:.5g}{deviation}{fewer}{at}"


def table_lines(lines: Sequence[Cells]) -> list[str]:
    header = [name for name in lines[0] if name != "notes" or any(each[name] for each in lines)]
    return terminal.table_lines(header, ([each[name] for name in header] for each in lines))


def warnings(records: Sequence[Record]) -> list[str]:
    """Names what is damaged, each main metric that a finished run never logged, and overrides."""
    found = [record.problem or "" for record in records if record.status == DAMAGED]
    found += recorded_warnings(records)
    lacking: dict[str, list[Record]] = {}
    for record in (each for each in records if each.status == "finished"):
        for name in (each for each in record.declared_metrics if each not in record.metrics):
            lacking.setdefault(name, []).append(record)
    for name, runs in lacking.items():
        who = str(runs[0].run) + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")
        hint = suggest(name, runs[0].metrics)
        found.append(f"main_metrics names {name}, which {who} never logged. {hint}")
    return [terminal.printable(each) for each in found]


def recorded_warnings(records: Sequence[Record]) -> list[str]:
    """Names the overrides that recorded results were measured with: they may have other data."""
    changed: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        for each in (each for each in record.recorded if each.overrides):
            changed.setdefault((each.split, " ".join(each.overrides)), []).append(record)
    return [record.recorded_problem for record in records if record.recorded_problem] + [
        f"The split {split} was evaluated with {overrides} in {listing((r.run for r in runs), 3)}."
        for (split, overrides), runs in changed.items()
    ]


def mark_warnings(records: Sequence[Record]) -> list[str]:
    changed = any(record.code_changed for record in records)
    return ["* The code has changed during or since this run."] if changed else []


def filter_warnings(
    shown: Sequence[Record], hidden: Sequence[Record], over: Sequence[str] = ("seed",)
) -> list[str]:
    """Names the runs that `--where` hides by their outcome from a group that it shows."""
    gone, lost = {record.run for record in hidden}, list[RunFolder]()
    for group in grouped([*shown, *hidden], over) if hidden else ():
        runs = [record.run for record in group.records]
        lost += [] if gone.issuperset(runs) else [run for run in runs if run in gone]
    words = f"--where chooses runs by how they went, so the means leave out {listing(lost)}."
    return [terminal.printable(words)] if lost else []


def group_warnings(records: Sequence[Record], groups: Sequence[Group]) -> list[str]:
    """Accounts for every run that is in no mean."""
    diverged = [record.run for group in groups for record in group.diverged]
    statuses = Counter(r.status for group in groups for r in group.records if r.run not in diverged)
    found = []
    if left := [f"{n} {status}" for status, n in statuses.items() if status != "finished"]:
        found.append(f"Only finished runs are averaged, which leaves out {', '.join(left)}.")
    if diverged:
        found.append(
            f"A value that is not finite leaves its group without a mean: {listing(diverged)}."
        )
    if repeats := [record.run for group in groups for record in group.repeats]:
        found.append(
            "Of runs with the same settings only the newest finished one counts, which leaves out "
            f"{listing(repeats)}."
        )
    for key, other in copies(records, groups[0].over).items() if groups else ():
        found.append(
            f"{key} always equals {other}, which keeps those runs apart. If it only passes "
            f"{other} on, add --over {key}."
        )
    if debug := [record.run for record in records if record.settings.get("debug")]:
        found.append(f"Debug runs are not averaged, which leaves out {listing(debug)}.")
    return [terminal.printable(each) for each in found]
