"""Implements `twinstep runs [ROOT…] [--json | --csv]`."""

import argparse
import csv
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.errors import UsageError, suggest
from twinstep.host import files
from twinstep.results import query
from twinstep.results.comparison import Group, differing, grouped, headline, metric_names
from twinstep.results.records import DAMAGED, DEAD, Record, survey
from twinstep.results.spreadsheets import spreadsheet_text

Row = dict[str, Any]
"""Holds a row's own columns, such as `status`, and the dictionaries `settings` and `metrics`."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("twinstep runs", description="Lists and compares runs.")
    add = parser.add_argument
    add("roots", metavar="ROOT", type=Path, nargs="*", help="runs, sweeps or folders of them")
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="also != < <= > >=")
    add("--sort", action="append", default=[], metavar="KEY", help="KEY:desc for highest first")
    add("--metric", action="append", default=[], metavar="PATTERN", help="the results to show")
    add("--seeds", action="store_true", help="mean ± standard deviation over seeds")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--csv", action="store_true")
    return parser


def main(arguments: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    roots = flags.roots or [Path("runs")]
    everything = survey(roots) if flags.roots or roots[0].exists() else []
    if all(record.status == DAMAGED for record in everything):
        flags.where, flags.sort, flags.metric = [], [], []  # no key could be known
    records = query.where(everything, flags.where)
    orders = [_sort_key(each, everything) for each in flags.sort]
    metrics = _metrics(flags.metric, everything)

    def rows_of(some: Sequence[Record], shown: Sequence[str]) -> list[Row]:
        return (_group_rows if flags.seeds else _run_rows)(some, shown, orders)

    if flags.json:
        print(files.json_text(rows_of(records, metrics), indent=1, default=str))
    elif flags.csv:
        _write_csv(rows_of(records, metrics))
    elif not records:
        which = (
            f"None of the {len(everything):,} runs matches" if everything else "There are no runs"
        )
        terminal.say(f"{which} in {', '.join(map(terminal.pasteable, roots))}.")
    else:
        # Different experiments have little in common, so each gets a table of its own.
        for experiment in dict.fromkeys(record.experiment for record in records):
            some = [record for record in records if record.experiment == experiment]
            sorted_by = [key for key, _ in orders if key in metrics]
            shown = metrics if flags.metric else headline(metric_names(some), *sorted_by[:1])
            _show(experiment, rows_of(some, shown))
    _remark(records, flags.seeds, marked=not (flags.json or flags.csv))
    return 0


def _sort_key(word: str, records: Sequence[Record]) -> tuple[str, bool]:
    key = word.removesuffix(":desc").removesuffix(":asc")
    return query.known_key(key, records, "--sort"), word.endswith(":desc")


def _metrics(patterns: Sequence[str], records: Sequence[Record]) -> list[str]:
    names, chosen = metric_names(records), []
    for pattern in patterns:
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            raise UsageError(f"--metric: no run has {pattern}. {suggest(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen)) or names


def _run_rows(
    records: Sequence[Record], metrics: Sequence[str], orders: Sequence[tuple[str, bool]]
) -> list[Row]:
    keys = differing(records)
    for key, descending in reversed(orders):
        records = query.in_order(records, lambda each: query.value_of(each, key), descending)  # noqa: B023
    return [
        {
            **{fact: query.value_of(record, fact) for fact in query.RUN_COLUMNS},
            "problem": record.problem,
            "settings": {key: record.settings.get(key) for key in keys},
            "metrics": {name: record.metrics.get(name) for name in metrics},
        }
        for record in records
    ]


def _group_rows(
    records: Sequence[Record], metrics: Sequence[str], orders: Sequence[tuple[str, bool]]
) -> list[Row]:
    def value(group: Group, key: str) -> Any:
        if key not in group.records[0].metrics:
            return query.value_of(group.records[0], key)
        return (spread := group.spread(key)) and spread.mean

    groups = [group for group in grouped(records) if group.finished]
    keys = [key for key in differing([group.records[0] for group in groups]) if key != "seed"]
    for key, descending in reversed(orders):
        groups = query.in_order(groups, lambda each: value(each, key), descending)  # noqa: B023
    return [
        {
            "experiment": group.records[0].experiment,
            "seeds": [record.settings.get("seed") for record in group.finished],
            "code_changed": any(record.code_changed for record in group.records),
            "folders": [str(record.run.path) for record in group.records],
            "settings": {key: group.records[0].settings.get(key) for key in keys},
            "metrics": {name: (each := group.spread(name)) and asdict(each) for name in metrics},
        }
        for group in groups
    ]


def _show(title: str, rows: Sequence[Row]) -> None:
    if not rows:
        return
    lines = [_cells(row) for row in rows]
    terminal.say(terminal.printable(title) or "Damaged", style="bold")
    terminal.table(list(lines[0]), [list(line.values()) for line in lines])
    terminal.say("")


def _cells(row: Row) -> dict[str, Any]:
    settings = {key: query.text_of(value) for key, value in row["settings"].items()}
    mark = "*" if row["code_changed"] else ""
    if "seeds" in row:
        spreads = {name: _plus_minus(each) for name, each in row["metrics"].items()}
        return settings | {"seeds": f"{len(row['seeds'])}{mark}"} | spreads
    progress = f"{row['step']}/{row['steps']}" if row["steps"] else row["step"]
    status = {"status": row["status"] + mark, "step": progress}
    return settings | status | row["metrics"] | {"folder": terminal.pasteable(row["folder"])}


def _plus_minus(spread: dict[str, Any] | None) -> str | None:
    if not spread:
        return None
    return f"{spread['mean']:.5g}" + ("" if spread["std"] is None else f" ± {spread['std']:.2g}")


def _write_csv(rows: Sequence[Row]) -> None:
    def flat(row: Row) -> Row:
        cells = {name: each for name, each in row.items() if name not in ("settings", "metrics")}
        cells |= row["settings"]
        for name, value in row["metrics"].items():
            if "seeds" in row:
                cells |= {f"{name} {part}": value and value[part] for part in ("mean", "std")}
            else:
                cells[name] = value
        return cells

    lines = [flat(row) for row in rows]
    table = (
        [list(lines[0]), *(list(line.values()) for line in lines)] if lines else [query.RUN_COLUMNS]
    )
    csv.writer(sys.stdout).writerows([map(_cell, line) for line in table])


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return "" if value is None else query.text_of(value)


def _remark(records: Sequence[Record], seeds: bool, marked: bool) -> None:
    statuses = Counter(record.status for record in records)
    for record in records:
        if record.status == DAMAGED:
            terminal.warn(terminal.printable(record.problem or ""))
    if seeds and (left := [f"{n} {s}" for s, n in statuses.items() if s != "finished"]):
        terminal.warn(f"Only finished runs are averaged, which leaves out {', '.join(left)}.")
    if marked and statuses[DEAD] and not seeds:
        terminal.say("A dead run's process or job is gone. To continue it: twinstep run.dir=FOLDER")
    if marked and any(record.code_changed for record in records):
        terminal.warn("* The code has changed during or since this run.")
