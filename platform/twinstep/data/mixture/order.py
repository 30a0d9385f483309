"""Deals the rows of each batch to the sources of a mixture, and keeps each source's position."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.contracts.data import Reading, Source, Streamed
from twinstep.contracts.draws import stable_hash
from twinstep.data.batches import epoch_indices
from twinstep.data.buckets import buckets_of
from twinstep.data.mixture.source import Drawn, Mixed, naming
from twinstep.data.shuffling import shuffled

_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Mixing:
    """Is the `Streamed` of a mixture."""

    mixed: Mixed
    streams: Mapping[str, Streamed]
    """Holds the streams of those sources that have no random access."""
    weights: Mapping[str, float]
    phases: Mapping[str, Mapping[str, float]]
    """Holds all the weights of each phase that has its own."""

    @property
    def description(self) -> str:
        sizes = {name: f"{len(each):,} examples" for name, each in self.mixed.sources.items()}
        sizes |= {name: each.description for name, each in self.streams.items()}
        return "a mixture of " + ", ".join(f"{name} ({size})" for name, size in sizes.items())

    @property
    def is_indexed(self) -> bool:
        return not self.streams

    def reading(self, rows: np.ndarray, batch_size: int, seed: int, position: Any) -> Reading:
        return _MixedReading(self, rows, batch_size, seed, position or {})

    def merged(self, positions: Sequence[Any]) -> Any:
        streams = {
            name: stream.merged([each["streams"][name] for each in positions])
            for name, stream in self.streams.items()
        }
        return positions[0] | {"streams": streams}

    def counts(self, position: Any) -> dict[str, float]:
        counts: dict[str, float] = {}
        for name, given in position["given"].items():
            own = {"examples": given, "epoch": given / len(self.mixed.sources[name])}
            if name in self.streams:
                own |= self.streams[name].counts(position["streams"][name])
            counts |= {f"{key}_{name}": value for key, value in own.items()}
        weights = self.weights_in(position["phase"])
        return counts | {"epoch": min(counts[f"epoch_{name}"] for name in weights if weights[name])}

    def weights_in(self, phase: str) -> Mapping[str, float]:
        return self.phases.get(phase, self.weights)


class _MixedReading:
    def __init__(
        self, mixing: Mixing, rows: np.ndarray, batch_size: int, seed: int, position: Any
    ) -> None:
        self._mixing, self._rows, self._size, self._seed = mixing, rows, batch_size, seed
        given, streams = position.get("given", {}), position.get("streams", {})
        self._given = {name: given.get(name, 0) for name in mixing.mixed.sources}
        self._phase = position.get("phase", "")
        self._streams = {
            name: stream.reading(rows, batch_size, self._seed_of(name), streams.get(name))
            for name, stream in mixing.streams.items()
        }

    def take(self, step: int, phase: str, wanted: np.ndarray) -> Drawn:
        of, keys, self._phase = self._dealt(step, phase), {}, phase
        for number, (name, source) in enumerate(self._mixing.mixed.sources.items()):
            if not (own := of == number).any():
                continue
            if name in self._streams:
                with naming(name):
                    found = self._streams[name].take(step, phase, own)
            else:
                places = self._given[name] + (np.cumsum(own) - 1)[self._rows[own[self._rows]]]
                found = self._indices(source, places, self._seed_of(name))
            self._given[name] += int(own.sum())
            if len(found):
                keys[number] = found
        return Drawn(of[self._rows], keys)

    def position(self) -> Any:
        streams = {name: each.position() for name, each in self._streams.items()}
        return {"given": dict(self._given), "streams": streams, "phase": self._phase}

    def close(self) -> None:
        for each in self._streams.values():
            each.close()

    def _seed_of(self, name: str) -> int:
        return type(self._seed)(stable_hash(self._seed, name))  # Its type selects the shuffle.

    def _dealt(self, step: int, phase: str) -> np.ndarray:
        """Returns the source of each row. Each source gets its share to within one row."""
        weights = self._mixing.weights_in(phase)
        ends = np.cumsum([weights[name] for name in self._given])
        # Multiples of the golden ratio spread evenly, so the roundings cancel over a few steps.
        offset = (stable_hash(self._seed, "mixture") / 2**64 + step * _GOLDEN) % 1
        if self._mixing.mixed.buckets:
            points = np.full(self._size, offset)
        else:
            rows = shuffled(np.arange(self._size), self._size, self._seed, "mixture", step)
            points = np.minimum((rows + offset) / self._size, np.nextafter(1, 0))
        return np.searchsorted(ends / ends[-1], points, side="right")

    def _indices(self, source: Source, places: np.ndarray, seed: int) -> np.ndarray:
        if self._mixing.mixed.buckets and (buckets := buckets_of(source)):
            epoch, number = divmod(int(places[0]) // self._size, sum(buckets.batches(self._size)))
            return epoch_indices(source, self._rows, self._size, seed, epoch, number)
        order = getattr(source, "epoch_order", shuffled)
        epochs, indices = np.divmod(places, len(source))
        for epoch in np.unique(epochs).tolist():
            inside = epochs == epoch
            indices[inside] = order(indices[inside], len(source), seed, "order", epoch)
        return indices
