"""Gathers the data that a report's script shows. Its size does not grow with the runs' length."""

import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from twinstep.errors import UsageError
from twinstep.report.curves import SMOOTHING, gather_curves
from twinstep.report.names import run_names
from twinstep.report.pictures import gather_pictures
from twinstep.results import comparison
from twinstep.results.comparison import Group
from twinstep.results.query import text_of
from twinstep.results.records import BEST, DAMAGED, DEAD, Record
from twinstep.results.tables import recorded_warnings

MOST_RUNS = 1000


def content(records: Sequence[Record], warnings: Sequence[str] = ()) -> dict[str, Any]:
    if len(records) > MOST_RUNS:
        raise UsageError(
            f"A report holds at most {MOST_RUNS:,} runs, and there are {len(records):,}. "
            "Choose some with --where."
        )
    damaged = [record for record in records if record.status == DAMAGED]
    records = [record for record in records if record.status != DAMAGED]
    titles = dict.fromkeys(record.experiment for record in records)
    experiments = {t: _experiment([r for r in records if r.experiment == t]) for t in titles}
    pictures, left_out = gather_pictures([record.run for record in records])
    names = run_names(records, {title: each["keys"] for title, each in experiments.items()})
    parts = zip(records, names, gather_curves(records), pictures, strict=True)
    return {
        "title": ", ".join(titles),
        "experiments": list(experiments.values()),
        "runs": [
            _run(record, experiments[record.experiment])
            | {"name": name, "curves": curves, "pictures": gallery}
            for record, name, curves, gallery in parts
        ],
        "smoothing": [0, *SMOOTHING],
        "warnings": [*(each.problem for each in damaged), *recorded_warnings(records), *warnings],
        "picturesLeftOut": left_out,
    }


def _id(record: Record) -> str:
    """Names a run in the page's URL, so that a link still holds in a report with further runs."""
    return hashlib.blake2b(os.fsencode(record.run.path.resolve()), digest_size=5).hexdigest()


def _experiment(records: Sequence[Record]) -> dict[str, Any]:
    main, groups = comparison.main_metrics(records), comparison.grouped(records)
    best = dict.fromkeys(BEST + record.best.metric for record in records if record.best)
    return {
        "name": records[0].experiment,
        "main": main,
        "results": [*main, *best, *comparison.recorded_metrics(records)],
        "keys": comparison.differing(records),
        "shared": {
            key: text_of(value)
            for key, value in records[0].settings.items()
            if all(key in each.settings and each.settings[key] == value for each in records)
        },
        "groups": list(map(_group, groups, comparison.group_settings(groups))),
    }


def _group(group: Group, settings: dict[str, Any]) -> dict[str, Any]:
    names = comparison.result_names([*group.finished, *group.diverged])
    others = [*(each for each in group.failed if not each.diverged), *group.unfinished]
    remarks = [(record, "diverged") for record in group.diverged]
    remarks += [(record, _failure(record) or record.status) for record in others]
    remarks += [(record, "was repeated, and is not counted") for record in group.repeats]
    return {
        "settings": {key: text_of(value) for key, value in settings.items()},
        "runs": [_id(record) for record in group.records],
        "remarks": [[_id(record), f"{group.label(record)} {words}"] for record, words in remarks],
        "at": group.recorded_at,
        "spreads": {
            name: asdict(each) if (each := group.spread(name)) else group.why_no_mean(name)
            for name in names
        },
    }


def _failure(record: Record) -> str | None:
    if record.status in ("failed", DEAD):
        return record.status
    return "diverged" if record.diverged else None


def _run(record: Record, experiment: dict[str, Any]) -> dict[str, Any]:
    own = [key for key in record.settings if key not in experiment["shared"]]
    return {
        "id": _id(record),
        "experiment": record.experiment,
        "status": record.status,
        "failure": _failure(record),
        "problem": record.problem,
        "stoppedEarly": record.stopped_early,
        "codeChanged": record.code_changed,
        "notes": record.settings.get("tracker.notes"),
        "step": record.step,
        "steps": record.steps,
        "best": record.best and asdict(record.best),
        "settings": {
            key: text_of(comparison.setting(record, key)) for key in (*experiment["keys"], *own)
        },
        "metrics": record.results,
        "at": record.result_steps,
        "recorded": list(map(asdict, record.recorded)),
        "phases": [[phase, *span] for phase, span in record.phases.items()],
        "restarts": record.restarts,
    } | _origin(record)


def _origin(record: Record) -> dict[str, Any]:
    """Says where a run is, and what started it. Its summary has no secret in it."""
    state = record.run.state()
    commands = dict.fromkeys(each.command for each in (*state.attempts, state.request))
    return {
        "folder": shlex.quote(str(record.run.path.absolute())),
        "commands": [command for command in commands if command],
        "attempts": [
            {
                "time": attempt.time,
                "firstStep": attempt.first_step,
                "devices": _devices(attempt.devices),
                "revision": attempt.revision,
                "job": attempt.job,
            }
            for attempt in state.attempts
        ],
    }


def _devices(names: Sequence[str]) -> str | None:
    return ", ".join(f"{count} × {name}" for name, count in Counter(names).items()) or None
