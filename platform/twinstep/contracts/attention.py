"""Holds the rules that both backends' `attention` modules share."""

import itertools
from collections.abc import Sequence

from twinstep.errors import UsageError

_MOST_SCORES = 256 * 256


def is_short(queries: int, keys: int) -> bool:
    """Says whether one head's scores are so few that storing them beats recomputing them."""
    return queries * keys <= _MOST_SCORES


def check_lengths(queries: int, keys: int, mask: str) -> None:
    if queries != keys:
        raise UsageError(
            f"Attention with {mask} needs as many queries as keys, and has {queries} and {keys}."
        )


def split_groups(lengths: Sequence[int], queries: int, keys: int) -> tuple[list[int], list[slice]]:
    """Splits the groups of block-causal attention into a short start and the rest.

    The first groups are cheapest as one masked attention, and are returned as lengths. Each later
    group is returned as a span of tokens, which attends to all keys up to its end without a mask.
    """
    if not sum(lengths) == queries == keys:
        raise UsageError(
            f"The groups' lengths add up to {sum(lengths)}, but there are {queries} queries and "
            f"{keys} keys. All three must be equal."
        )
    ends = itertools.accumulate(lengths, initial=0)
    spans = [slice(start, end) for start, end in itertools.pairwise(ends) if end > start]
    first = [span.stop - span.start for span in spans if is_short(span.stop, span.stop)]
    return first, spans[len(first) :]
