"""Implements `twinstep report RUN… -o FILE.html`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.report.page import REPORT, write_report
from twinstep.results.query import hidden_by_outcome, where
from twinstep.results.records import DAMAGED, survey
from twinstep.results.tables import filter_warnings


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep report", description="Writes runs as one web page.")
    add = parser.add_argument
    add("runs", metavar="RUN", type=Path, nargs="+", help="runs, sweeps or folders of them")
    add("-o", "--output", metavar="FILE.html", type=Path, default=Path(REPORT))
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="as for `runs`")
    flags = parser.parse_intermixed_args(arguments)
    found = []
    for folder in flags.runs:  # one at a time, so that the runs keep the order they were named in
        if not (inside := survey([folder])):
            raise UsageError(f"{terminal.pasteable(folder)} is not a run, and holds none.")
        found += inside
    found = list({each.run.path.resolve(): each for each in found}.values())
    records = where(found, flags.where)
    problems = [
        terminal.printable(each.problem or "") for each in records if each.status == DAMAGED
    ]
    if len(problems) == len(records):
        raise UsageError(" ".join(problems) or f"None of the {len(found):,} runs matches.")
    filtered = filter_warnings(records, hidden_by_outcome(found, flags.where))
    for problem in (*problems, *filtered):
        terminal.warn(problem)
    write_report(records, flags.output, filtered)
    terminal.say(f"Wrote {terminal.pasteable(flags.output)}")
    return 0
