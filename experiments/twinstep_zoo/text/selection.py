"""Chooses the tokens of each split, as spans of a corpus, so that nothing is tokenised again."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.caching import MappedArray
from twinstep.datasets import stable_hash
from twinstep_zoo.text.corpus import Corpus
from twinstep_zoo.text.store import NewColumn, cached, home_of

_GROUP_BITS = 18
_OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class Selection:
    """Holds the spans of a corpus that make up one split."""

    starts: MappedArray
    """Holds where each span starts among the corpus's tokens."""
    bounds: MappedArray
    """Holds where each span starts if all are laid end to end, and then where the last ends."""
    records: int
    tokens: int
    cut: int
    """Counts the chats that are longer than a row."""
    unanswered: int
    """Counts the chats that are left out, because their answers all lie past the row's end."""
    shared: int
    """Counts the documents of which another split has the other part."""


def select(
    corpus: Corpus, length: int, fraction: float, seed: int, cache: str | None
) -> tuple[Selection, Selection]:
    """Returns the part of a corpus that is kept, and the `fraction` of it that is held out."""
    limit = length if corpus.has_chats else None

    def build(new_column: NewColumn) -> dict[str, Any]:
        held, divided = _held_out_groups(corpus, limit, fraction, seed)
        sides = {name: _Side(new_column, name, limit) for name in ("kept", "held")}
        for records, unanswered in _usable(corpus, limit):
            groups, starts, stops = _groups(records, seed), records["start"], records["stop"]
            cuts = np.where(held[groups], starts, stops)
            tails = np.maximum(2, np.rint((stops - starts) * fraction).astype(np.int64))
            cuts = np.where(divided[groups], np.maximum(starts, stops - tails), cuts)
            sides["kept"].append(starts, cuts, divided[groups])
            sides["held"].append(cuts, stops, divided[groups])
            sides["kept"].counts["unanswered"] += unanswered
        return {name: dict(side.counts) for name, side in sides.items()}

    entry = cached(home_of(cache, ["selection", corpus.digest, limit, fraction, seed]), build)
    kept, held = (
        Selection(entry.column(f"{name}_starts"), entry.column(f"{name}_bounds"), **counts)
        for name, counts in entry.notes.items()
    )
    return kept, held


def repeated(held_out: Corpus, train: Corpus) -> int:
    """Counts the held-out documents or chats that the training files have too."""
    hashes, copies = np.unique(held_out.entry.column("records").array["hash"], return_counts=True)
    seen = np.zeros(len(hashes), bool)
    for records in train.entry.chunks("records"):
        places = np.searchsorted(hashes, records["hash"]) % len(hashes)
        seen[places[hashes[places] == records["hash"]]] = True
    return int(copies[seen].sum())


def _usable(corpus: Corpus, limit: int | None) -> Iterator[tuple[np.ndarray, int]]:
    """Yields the records in parts, each with the number of chats that were left out of it."""
    for records in corpus.entry.chunks("records"):
        prompts = records["prompt"]
        usable = records[(prompts > 0) & (prompts < limit)] if limit else records
        yield usable, len(records) - len(usable)


def _groups(records: np.ndarray, seed: int) -> np.ndarray:
    """Sorts records into a fixed number of groups by their content, so that copies share one."""
    odd = np.uint64(stable_hash("held out", seed) | 1)
    return (records["hash"] * odd >> np.uint64(64 - _GROUP_BITS)).astype(np.int64)


def _held_out_groups(
    corpus: Corpus, limit: int | None, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns which groups are held out whole, and which give only the end of their documents."""
    sizes = np.zeros(2**_GROUP_BITS, np.int64)
    held, divided = np.zeros((2, len(sizes)), bool)
    if not fraction:
        return held, divided
    for records, _ in _usable(corpus, limit):
        np.add.at(sizes, _groups(records, seed), 1 if limit else records["stop"] - records["start"])
    if not limit:
        divided = sizes > sizes.sum() / 2
        sizes[divided] = 0
    if np.count_nonzero(sizes) > 1:
        wanted = round(fraction * sizes.sum(), 6)
        # A document that alone would overshoot by far is taken only if there is no smaller one.
        fitting = np.where(sizes <= max(2 * wanted, sizes[sizes > 0].min()), sizes, 0)
        held = (fitting > 0) & (np.cumsum(fitting) - fitting < wanted)
        if held[sizes > 0].all():
            held[np.flatnonzero(held)[-1]] = False
    return held, divided


class _Side:
    def __init__(self, new_column: NewColumn, name: str, limit: int | None) -> None:
        self._starts = new_column(f"{name}_starts", _OFFSET)
        self._bounds, self._limit = new_column(f"{name}_bounds", _OFFSET), limit
        self._bounds.append([0])
        self.counts = Counter(records=0, tokens=0, cut=0, unanswered=0, shared=0)

    def append(self, starts: np.ndarray, stops: np.ndarray, shared: np.ndarray) -> None:
        present = stops > starts
        whole = (stops - starts)[present]
        sizes = np.minimum(whole, self._limit) if self._limit else whole
        self._starts.append(starts[present])
        self._bounds.append(self.counts["tokens"] + np.cumsum(sizes))
        self.counts.update(
            records=len(sizes),
            tokens=int(sizes.sum()),
            cut=int((sizes < whole).sum()),
            shared=int(shared[present].sum()),
        )
