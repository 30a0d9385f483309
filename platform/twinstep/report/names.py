"""Names the runs of a report by what differs between them."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from twinstep.results.comparison import setting
from twinstep.results.query import text_of
from twinstep.results.records import Record

_MOST_KEYS, _LONGEST_VALUE = 4, 32


def run_names(records: Sequence[Record], keys: Mapping[str, Sequence[str]]) -> list[str]:
    """Takes the `keys` that differ in each experiment. Runs that are still alike get a folder."""
    telling = {
        title: _most_telling([each for each in records if each.experiment == title], differing)
        for title, differing in keys.items()
    }

    def name(record: Record) -> str:
        shown, differing = telling[record.experiment], keys[record.experiment]
        words = [
            record.experiment if len(keys) > 1 else "",
            str(record.settings.get("tracker.name") or ""),
            *(f"{key}={_brief(setting(record, key))}" for key in shown),
            f"+{len(differing) - len(shown)} more" if len(shown) < len(differing) else "",
        ]
        return " ".join(filter(None, words))

    uses = Counter(names := [name(record) for record in records])
    paths = [record.run.path.absolute() for record in records]
    above = Path(os.path.commonpath([path.parent for path in paths]) if paths else "")
    places = [str(path.relative_to(above)) for path in paths]
    return [
        (f"{each} ({place})" if uses[each] > 1 else each) if each else place
        for each, place in zip(names, places, strict=True)
    ]


def _most_telling(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    """Chooses the few keys that a name has room for: those that tell the most runs apart."""
    columns = {key: [_brief(setting(record, key)) for record in records] for key in keys}
    chosen: list[str] = []

    def kinds_with(key: str) -> int:
        return len(set(zip(*(columns[each] for each in (*chosen, key)), strict=True)))

    for _ in keys[:_MOST_KEYS]:
        chosen.append(max((key for key in keys if key not in chosen), key=kinds_with))
    return sorted(chosen, key=lambda key: (key == "seed", keys.index(key)))


def _brief(value: object) -> str:
    """Shortens a long value in its middle, since paths differ at their ends."""
    text = text_of(float(f"{value:.5g}") if isinstance(value, float) else value)
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}…{text[-half:]}"
