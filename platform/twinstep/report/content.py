"""Gathers the data that a report's script shows. Its size does not grow with the runs' length."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from twinstep.errors import UsageError
from twinstep.report.pictures import gather_pictures
from twinstep.results.comparison import differing, headline, metric_names
from twinstep.results.curves import Series, read_curves
from twinstep.results.query import text_of
from twinstep.results.records import DAMAGED, Record

MOST_RUNS = 1000
_MOST_POINTS, _MOST_POINTS_A_CURVE = 200_000, 2000
_LONGEST_LABEL = 48


def content(records: Sequence[Record]) -> dict[str, Any]:
    if len(records) > MOST_RUNS:
        raise UsageError(
            f"A report holds at most {MOST_RUNS:,} runs, and there are {len(records):,}. "
            "Choose some with --where."
        )
    damaged = [record for record in records if record.status == DAMAGED]
    records = [record for record in records if record.status != DAMAGED]
    keys = differing(records)
    pictures, left_out = gather_pictures([record.run for record in records])
    runs = [
        {
            "name": name,
            "folder": str(record.run.path),
            "status": record.status + ("*" if record.code_changed else ""),
            "problem": record.problem,
            "notes": record.settings.get("tracker.notes"),
            "step": record.step,
            "steps": record.steps,
            "settings": [record.settings.get(key) for key in keys],
            "metrics": record.metrics,
            "phases": [[phase, *span] for phase, span in record.phases.items()],
            "restarts": record.restarts,
            "curves": _curves(record, _MOST_POINTS // len(records)),
            "pictures": own,
        }
        for record, name, own in zip(records, _names(records, keys), pictures, strict=True)
    ]
    shared = records[0].settings if records else {}
    return {
        "title": ", ".join(dict.fromkeys(record.experiment for record in records)),
        "runs": runs,
        "keys": keys,
        "shared": [[k, text_of(v)] for k, v in shared.items() if k not in keys and k[:4] != "run."],
        "headline": headline(metric_names(records)),
        "damaged": [record.problem for record in damaged],
        "picturesLeftOut": left_out,
    }


def _names(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    """Labels each run by its given name, or its differing settings if short, or else its folder."""
    paths = [record.run.path for record in records]
    above = os.path.commonpath([path.parent for path in paths]) if paths else ""

    def name(record: Record) -> str:
        if given := record.settings.get("tracker.name"):
            return str(given)
        label = " ".join(f"{key}={text_of(record.settings.get(key))}" for key in keys)
        short = 0 < len(label) <= _LONGEST_LABEL and not record.settings.get("run.dir")
        return label if short else str(record.run.path.relative_to(above))

    uses = Counter(names := [name(record) for record in records])
    return [n if uses[n] == 1 else f"{n} ({p.name})" for n, p in zip(names, paths, strict=True)]


def _curves(record: Record, points: int) -> dict[str, dict[str, Any]]:
    curves = read_curves(record.run)
    most = min(_MOST_POINTS_A_CURVE, points // max(1, len(curves)))
    return {name: _listed(series, most) for name, series in curves.items()}


def _listed(series: Series, most: int) -> dict[str, Any]:
    steps, values = series.thinned(most)
    rounded = [float(f"{each:.6g}") if math.isfinite(each) else None for each in values.tolist()]
    return {"x": steps.tolist(), "y": rounded, "logged": len(series.steps)}
