"""Implements `twinstep runs [ROOT…] [--over KEY] [--watch] [--json | --csv]`."""

import argparse
import csv
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.host import files
from twinstep.results import query, rows, tables
from twinstep.results.comparison import (
    Group,
    differing,
    group_settings,
    grouped,
    result_names,
    setting,
)
from twinstep.results.records import DAMAGED, DEAD, Record, survey
from twinstep.results.watching import follow


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("twinstep runs", description="Lists and compares runs.")
    add = parser.add_argument
    add("roots", metavar="ROOT", type=Path, nargs="*", help="runs, sweeps or folders of them")
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="also != < <= > >=")
    add("--sort", action="append", default=[], metavar="KEY", help="KEY:desc for highest first")
    add("--metric", action="append", default=[], metavar="PATTERN", help="the results to show")
    meaning = "mean ± standard deviation of runs that differ only in this setting"
    add("--over", action="append", default=[], metavar="KEY", help=meaning)
    add("--seeds", action="append_const", dest="over", const="seed", help="the same as --over seed")
    add("--watch", action="store_true", help="follow the runs until none is queued or running")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--csv", action="store_true")
    return parser


def main(arguments: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    roots, as_data = flags.roots or [Path("runs")], flags.json or flags.csv
    if flags.watch:
        everything = follow(roots, functools.partial(_frame, flags), quiet=as_data)
    else:
        everything = survey(roots) if flags.roots or roots[0].exists() else []
    listing = _Listing(flags, everything)
    if flags.json:
        print(files.json_text(listing.rows(), indent=1, default=str))
    elif flags.csv:
        csv.writer(sys.stdout).writerows(rows.csv_lines(listing.rows(), bool(listing.over)))
    elif not listing.records:
        which = (
            f"None of the {len(everything):,} runs matches" if everything else "There are no runs"
        )
        terminal.say(f"{which} in {', '.join(map(terminal.pasteable, roots))}.")
    else:
        for title, lines in listing.tables().items():
            terminal.say(title, style="bold")
            print(*lines, "", sep="\n", flush=True)
        if any(record.status == DEAD for record in listing.records):
            terminal.say(
                "A dead run's process or job is gone. To continue it: twinstep run.dir=FOLDER"
            )
    for warning in listing.warnings() + ([] if as_data else tables.mark_warnings(listing.records)):
        terminal.warn(warning)
    return 0


def _frame(flags: argparse.Namespace, everything: Sequence[Record]) -> list[str]:
    """Shows runs that are under way, and so may not yet have the metrics that `flags` ask for."""
    try:
        listing, notes = _Listing(flags, everything), []
    except query.NotLogged as error:
        plain = argparse.Namespace(where=[], sort=[], metric=[], over=flags.over)
        listing, notes = _Listing(plain, everything), [error.note]
    shown = list(listing.tables().items())
    if listing.over:  # A group's line has no room for its runs' progress.
        active = [record for record in listing.records if record.active]
        shown += [("Under way", listing.run_table(active))] if active else []
    return [*notes, *(line for title, lines in shown for line in (title, *lines, ""))]


class _Listing:
    """Holds the runs that the flags choose, in their order, and the groups of `--over`."""

    def __init__(self, flags: argparse.Namespace, everything: Sequence[Record]) -> None:
        if all(record.status == DAMAGED for record in everything):  # no key could be known
            flags = argparse.Namespace(where=[], sort=[], metric=[], over=[])
        self.over = query.over_keys(flags.over, everything, "--over")
        self._orders = [query.sort_key(word, everything) for word in flags.sort]
        self._chosen = query.matching_metrics(flags.metric, everything)
        self._metrics = self._chosen or result_names(everything)
        self.records = rows.sorted_runs(query.where(everything, flags.where), self._orders)
        # Groups begin in the order of their first runs, whatever `--sort` does to those.
        groups = grouped(query.where(everything, flags.where), self.over) if self.over else []
        self._groups = rows.sorted_groups(groups, self._orders)
        self._hidden = query.hidden_by_outcome(everything, flags.where) if self.over else []

    def rows(self) -> list[rows.Row]:
        if self.over:
            return rows.group_rows(self._groups, self._metrics)
        return rows.run_rows(self.records, self._metrics)

    def tables(self) -> dict[str, list[str]]:
        """Returns a table for each experiment, since different ones have little in common."""
        found = {}
        for name in dict.fromkeys(each.experiment for each in self._groups or self.records):
            title = terminal.printable(name) or "Damaged"
            if not self.over:
                found[title] = self.run_table([r for r in self.records if r.experiment == name])
            elif groups := [group for group in self._groups if group.experiment == name]:
                found[title] = self._group_table(groups)
        return found

    def warnings(self) -> list[str]:
        left_out = tables.group_warnings(self.records, self._groups) if self.over else []
        filtered = tables.filter_warnings(self.records, self._hidden, self.over)
        return tables.warnings(self.records) + left_out + filtered

    def run_table(self, records: Sequence[Record]) -> list[str]:
        keys, metrics = differing(records), self._columns(records)
        lines = [
            {key: query.text_of(setting(record, key)) for key in keys}
            | tables.run_cells(record, metrics)
            for record in records
        ]
        return tables.table_lines(lines)

    def _group_table(self, groups: Sequence[Group]) -> list[str]:
        metrics = self._columns([record for group in groups for record in group.finished])
        lines = [
            {key: query.text_of(value) for key, value in settings.items()}
            | tables.group_cells(group, metrics)
            for group, settings in zip(groups, group_settings(groups), strict=True)
        ]
        return tables.table_lines(lines)

    def _columns(self, records: Sequence[Record]) -> list[str]:
        return self._chosen or tables.columns(records, [key for key, _ in self._orders])
