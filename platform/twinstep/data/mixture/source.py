"""Reads the sources of a mixture as one, and refuses those that do not fit together."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from twinstep.contracts.data import Batch, Facts, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.trees import readable, rebuilt
from twinstep.data.batches import as_columns
from twinstep.data.buckets import Buckets, buckets_of
from twinstep.data.mixture.collation import SharedCollation, shared_collation
from twinstep.errors import RunError, UsageError, listing

_OPTIONAL = {"weight": np.float32(1), "damaged": np.False_}
"""Gives the columns that a source may lack, with the values that its rows then get."""
_KEY = re.compile(r"(?<![\w./])dataset\.(?!workers|sources)(?=\w+(=|[ ,]|\.( |$)))")


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Makes an error name its source, and the keys under which that source has its settings."""
    try:
        yield
    except (UsageError, RunError) as error:
        kind = RunError if isinstance(error, RunError) else UsageError
        message = _KEY.sub(f"dataset.sources.{source}.", str(error))
        raise kind(f"The source {source}: {message}") from None


class Drawn(NamedTuple):
    """Holds the number of each row's source, and by that number the keys of the source's rows."""

    of: np.ndarray
    keys: Mapping[int, np.ndarray]


@dataclass(frozen=True, eq=False)
class Mixed:
    """Is a `Source` of all its sources' examples, one source after the other."""

    sources: Mapping[str, Source]

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def seeds_generators(self) -> bool:
        return any(getattr(each, "seeds_generators", False) for each in self.sources.values())

    @functools.cached_property
    def buckets(self) -> Buckets | None:
        """Keeps the sources apart if one has several buckets, as their shapes then differ."""
        found = [buckets_of(each) for each in self.sources.values()]
        if not any(each and len(each.members) > 1 for each in found):
            return None
        numbers, first = [], 0
        for own, source in zip(found, self.sources.values(), strict=True):
            numbers.append(first + (own.of.astype(int) if own else np.zeros(len(source), int)))
            first = numbers[-1].max() + 1
        return Buckets(np.concatenate(numbers))

    @functools.cached_property
    def collation(self) -> SharedCollation | None:
        return shared_collation(self.sources)

    def read(self, indices: np.ndarray | Drawn, draws: Draws) -> Any:
        of, keys = indices if isinstance(indices, Drawn) else self._drawn(indices)
        names, parts = list(self.sources), {}
        back = np.argsort(np.argsort(of, kind="stable"))
        if collation := self.collation:
            examples = []
            for number, own in keys.items():
                rows = replace(draws, positions=draws.positions[of == number])
                with naming(names[number]):
                    examples += collation.examples(names[number], own, rows)
            return rebuilt(as_columns(collation.batch([examples[n] for n in back], draws), len(of)))
        for number, own in keys.items():
            rows = replace(draws, positions=draws.positions[of == number])
            lacking = {name: np.full(len(own), _OPTIONAL[name]) for name in self.optional_columns}
            parts[names[number]] = lacking | self._read(names[number], own, rows)
        _check_columns(parts, shapes=True)
        columns = next(iter(parts.values()))
        return rebuilt({n: np.concatenate([e[n] for e in parts.values()])[back] for n in columns})

    @functools.cached_property
    def optional_columns(self) -> list[str]:
        """Names those that some source has. It reads an example of each, and checks the fit."""
        row = np.arange(1)
        parts = {name: self._read(name, row, Draws(0, "sample", 0, row)) for name in self.sources}
        _check_columns(parts, shapes=not (self.collation or self.buckets))
        return [name for name in _OPTIONAL if any(name in each for each in parts.values())]

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.sources.values())])

    def _drawn(self, indices: np.ndarray) -> Drawn:
        of = np.searchsorted(self._bounds, indices, side="right") - 1
        return Drawn(of, {n: indices[of == n] - self._bounds[n] for n in np.unique(of).tolist()})

    def _read(self, name: str, keys: np.ndarray, draws: Draws) -> Batch:
        with naming(name):
            return as_columns(self.sources[name].read(keys, draws), len(keys))


def _check_columns(parts: Mapping[str, Batch], shapes: bool) -> None:
    def described(batch: Batch) -> dict[str, str]:
        return {
            readable(name): ("text" if column.dtype.kind == "U" else str(column.dtype))
            + f" of shape {column.shape[1:]}" * shapes
            for name, column in batch.items()
            if name not in _OPTIONAL
        }

    (first, ours), *others = ((name, described(batch)) for name, batch in parts.items())
    for name, theirs in others:
        for column in (each for each in ours | theirs if ours.get(each) != theirs.get(each)):
            raise UsageError(
                f"The sources {first} and {name} do not fit in one batch: an example's {column!r} "
                f"is {ours.get(column, 'absent')} in {first}, and {theirs.get(column, 'absent')} "
                f"in {name}. Give both the same columns, types and sizes."
            )


def shared_facts(facts: Mapping[str, Facts]) -> Facts:
    """Joins the sources' facts, which must agree. A flag is set if any source sets it."""
    shared: dict[str, Any] = {}
    givers: dict[str, str] = {}
    for name, own in facts.items():
        for key, value in own.items():
            giver, known = givers.setdefault(key, name), shared.setdefault(key, value)
            if isinstance(value, bool) and isinstance(known, bool):
                shared[key] = known or value
            elif _plain(value) != _plain(known):
                what, ours, theirs = _difference(key, _plain(known), _plain(value))
                raise UsageError(
                    f"The sources {giver} and {name} do not fit together: {what} is {ours} in "
                    f"{giver}, and {theirs} in {name}. Give dataset.sources.{giver} and "
                    f"dataset.sources.{name} settings that make it the same."
                )
    return shared


def _plain(value: Any) -> Any:
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _difference(key: str, ours: Any, theirs: Any) -> tuple[str, str, str]:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        inner = next(each for each in {**ours, **theirs} if ours.get(each) != theirs.get(each))
        return _difference(f"{key}.{inner}", ours.get(inner), theirs.get(inner))
    first, second = (f"[{listing(e)}]" if isinstance(e, list) else str(e) for e in (ours, theirs))
    return key, first[:200], second[:200]
