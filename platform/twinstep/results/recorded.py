"""Reads what `eval --split` has recorded of a run, as results beside those of training."""

from collections.abc import Sequence
from dataclasses import dataclass

from twinstep.errors import UsageError
from twinstep.runs.evaluated import read_evaluations
from twinstep.runs.folder import RunFolder

RECORDED = "recorded/"
"""Goes before such a metric's name, since training may log one of the same name at another step."""
_COUNTS = ("examples", "damaged")
_MOST_UNMATCHED = 3


@dataclass(frozen=True)
class Recorded:
    """Holds the newest record of one split."""

    split: str
    step: int
    at_best: bool
    """Says whether the step was chosen as the best, and still is."""
    time: str
    overrides: tuple[str, ...]
    metrics: dict[str, float | None]
    """Holds the values by their names with `recorded/`."""

    def leading(self, main_metrics: Sequence[str]) -> list[str]:
        """Names its counterparts of the main metrics, or else its first few metrics."""

        def meaning(name: str) -> tuple[set[str], str]:
            # A variant must match: a masked accuracy is no counterpart of an unmasked one.
            prefix, _, rest = name.removeprefix(RECORDED).partition("/")
            return set(prefix.split("_")[1:]) - {"ema", *self.split.split("_")}, rest

        found = [n for main in main_metrics for n in self.metrics if meaning(n) == meaning(main)]
        others = [name for name in self.metrics if meaning(name)[1] not in _COUNTS]
        return list(dict.fromkeys(found)) or others[:_MOST_UNMATCHED]


def newest_records(run: RunFolder, best_step: int | None) -> tuple[Recorded, ...]:
    """Raises `UsageError` for a damaged record, which might have been the newest of any split."""
    try:
        newest = {record["split"]: record for record in read_evaluations(run)}
        return tuple(
            Recorded(
                str(split),
                int(record["step"]),
                bool(record["best"]) and best_step in (None, record["step"]),
                str(record["time"]),
                tuple(map(str, record["overrides"])),
                {RECORDED + name: v and float(v) for name, v in record["metrics"].items()},
            )
            for split, record in newest.items()
        )
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(f"{run} has a record in evaluations/ that is damaged: {error!r}") from None
