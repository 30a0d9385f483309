"""Chooses the metrics that lead a summary, a table or a report."""

from collections.abc import Sequence

from twinstep.config.goals import direction_of

_MOST_RESULTS = 5


def headline(names: Sequence[str], first: str | None = None) -> list[str]:
    """Chooses a few of the logged metrics, for runs that declare no `main_metrics`."""
    evaluated = [name for name in names if name.startswith("eval/") and name != "eval/examples"]
    # A breakdown, such as accuracy_01, comes after every overall metric, such as accuracy.
    evaluated.sort(key=lambda name: name.rpartition("_")[0] in names)
    scores = [each for name in evaluated for each in _with_variants(name, names)]
    leading = [name for name in (first, "train/loss", "eval/loss") if name and name in names]
    return list(dict.fromkeys([*leading, *scores, *evaluated]))[:_MOST_RESULTS]


def _with_variants(name: str, names: Sequence[str]) -> list[str]:
    """Lists a score such as an accuracy with its variants, since nothing says which is meant."""
    if direction_of(name) != "max" or name.rpartition("_")[0] in names:
        return []
    ending, others = name.removeprefix("eval"), ("eval_ema", "eval_quick")
    found = (each for each in names if each.startswith("eval") and each.endswith(ending))
    return [each for each in found if not each.startswith(others)]
