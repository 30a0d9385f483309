"""Predicts many edits in each call of the model, in a few shapes whatever their lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from twinstep import Batch, Predictor, UsageError
from twinstep_zoo.splice.data.fasta import Bases
from twinstep_zoo.splice.data.genes import one_hot
from twinstep_zoo.splice.variants.edits import Edit

T = TypeVar("T")
Predictions = Iterator[tuple[Edit, np.ndarray, np.ndarray]]
"""Yields edits in any order, each with the arguments of `Edit.scores`."""

_BASES_ON_CPU, _BASES_ON_ACCELERATOR, _USUAL_ALLELES = 1 << 14, 1 << 19, 32
"""Limit a device's share of a call. A CPU is fastest while the activations fit in its cache."""
_ROOM = (8, 64, 1024, 16_384, 65_536)
"""Lists the lengths that alleles are padded to."""


class Engine(Protocol):
    @property
    def longest_allele(self) -> int: ...

    def predict(self, edits: Sequence[Edit]) -> Predictions: ...


class _Layout(NamedTuple):
    """Describes an example of `compare`: a stretch of the reference, and the edits in it."""

    slots: int
    span: int
    """Limits the distance from the first edit to the last."""
    room: int
    """Limits the length of the alleles."""


@dataclass(frozen=True)
class Patches:
    """Scores with a CNN's `compare`, which computes only what an edit can change."""

    predictor: Predictor
    context: int
    distance: int
    alleles_per_call: int | None
    longest_allele = _ROOM[-1]

    def predict(self, edits: Sequence[Edit]) -> Predictions:
        examples: dict[_Layout, list[list[Edit]]] = {}
        for layout, example in self._grouped(edits):
            examples.setdefault(layout, []).append(example)
        for layout, alike in examples.items():
            usual = _usual_alleles(self.predictor, self.context + 2 * self.distance + layout.room)
            most = (self.alleles_per_call or usual) // layout.slots
            for part, size in _in_calls(alike, most, self.predictor.devices):
                yield from self._called(part, size, layout)

    def _grouped(self, edits: Sequence[Edit]) -> Iterator[tuple[_Layout, list[Edit]]]:
        """Puts neighbours in one example, so that they share the reference's prediction."""
        shared = [(8, self.context // 2), (2, self.context // 8), (1, 0)]
        most = self.alleles_per_call or len(edits)
        layouts = [_Layout(slots, span, _ROOM[0]) for slots, span in shared if slots <= most]
        genes: dict[Bases, list[Edit]] = {}
        for edit in edits:
            if (room := next(n for n in _ROOM if n >= len(edit.allele))) > _ROOM[0]:
                yield _Layout(1, 0, room), [edit]
            else:
                genes.setdefault(edit.bases, []).append(edit)
        for waiting in genes.values():
            waiting.sort(key=lambda edit: edit.centre)
            while waiting:
                for layout in layouts:
                    last = waiting[0].centre + layout.span
                    near = [edit for edit in waiting[: layout.slots] if edit.centre <= last]
                    if 2 * len(near) > layout.slots:  # An empty slot costs as much as a full one.
                        break
                yield layout, near
                del waiting[: len(near)]

    def _called(self, examples: Sequence[list[Edit]], size: int, layout: _Layout) -> Predictions:
        distance, flank = self.distance, self.context // 2
        rows, width = 2 * distance + 1, 2 * distance + layout.room
        sequence = np.zeros((size, layout.span + rows + self.context), np.uint8)
        patches = np.zeros((size, layout.slots, width), np.uint8)
        bounds = np.zeros((size, layout.slots, 2), np.int32)
        for n, edits in enumerate(examples):
            first = edits[0].centre - distance
            sequence[n] = edits[0].bases.read(first - flank, first + layout.span + rows + flank)
            for slot, edit in enumerate(edits):
                start = edit.start - distance
                patches[n, slot] = edit.read(start, width)
                bounds[n, slot] = start - first, start - first + width - edit.growth
        batch = {"sequence": one_hot(sequence), "patches": one_hot(patches), "bounds": bounds}
        found = self.predictor.call("compare", batch)
        for n, edits in enumerate(examples):
            for slot, edit in enumerate(edits):
                reference = found["reference"][n, edit.centre - edits[0].centre :][:rows]
                patched = found["patched"][n, slot, edit.centre - edit.start :][
                    : rows + edit.growth
                ]
                yield edit, reference, self._exact_beyond_reach(edit, reference, patched.copy())

    def _exact_beyond_reach(
        self, edit: Edit, reference: np.ndarray, patched: np.ndarray
    ) -> np.ndarray:
        """Copies the rows that cannot see the edit, so that rounding picks no offset among them."""
        unseen = self.distance - self.context // 2
        if (before := min(unseen - (edit.centre - edit.start), len(patched))) > 0:
            patched[:before] = reference[:before]
        if (after := min(unseen - (edit.stop - 1 - edit.centre), len(patched))) > 0:
            patched[-after:] = reference[-after:]
        return patched


@dataclass(frozen=True)
class Windows:
    """Scores with `classify`, on whole windows with POS in their middle, as attention needs."""

    predictor: Predictor
    context: int
    distance: int
    alleles_per_call: int | None

    def __post_init__(self) -> None:
        if self._lead < 0:
            raise UsageError(
                f"model.distance={self.distance} does not fit in the {self._window:,} positions "
                f"that this model predicts. Use at most {(self._window - 1) // 2}."
            )

    @property
    def _window(self) -> int:
        return int(self.predictor.facts["window"])

    @property
    def _lead(self) -> int:
        """Returns how many of a window's positions come before those that are compared."""
        return (self._window - 1) // 2 - self.distance

    @property
    def longest_allele(self) -> int:
        return self._window - self._lead - 2 * self.distance

    def predict(self, edits: Sequence[Edit]) -> Predictions:
        examples: list[tuple[Edit, bool]] = []
        sites: dict[tuple[Bases, int], list[Edit]] = {}
        for edit in edits:
            sites.setdefault((edit.bases, edit.centre), []).append(edit)
        for alleles in sites.values():  # Each reference comes once, just before its alleles.
            examples += [(alleles[0], False), *((edit, True) for edit in alleles)]
        usual, reference = _usual_alleles(self.predictor, self._window + self.context), np.empty(0)
        for part, size in _in_calls(
            examples, self.alleles_per_call or usual, self.predictor.devices
        ):
            found = self.predictor.call("classify", self._batch(part, size))["probabilities"]
            for (edit, is_edited), rows in zip(part, found[:, self._lead :], strict=False):
                if is_edited:
                    yield edit, reference, rows[: len(reference) + edit.growth]
                else:
                    reference = rows[: 2 * self.distance + 1]

    def _batch(self, examples: Sequence[tuple[Edit, bool]], size: int) -> Batch:
        length = self._window + self.context
        sequence = np.zeros((size, length), np.uint8)
        for n, (edit, is_edited) in enumerate(examples):
            first = edit.centre - self.distance - self._lead - self.context // 2
            sequence[n] = (
                edit.read(first, length) if is_edited else edit.bases.read(first, first + length)
            )
        return {"sequence": one_hot(sequence)}


def _usual_alleles(predictor: Predictor, bases_each: int) -> int:
    bases = _BASES_ON_CPU if predictor.on_cpu else _BASES_ON_ACCELERATOR
    return predictor.devices * min(bases // bases_each, _USUAL_ALLELES)


def _in_calls(examples: Sequence[T], most: int, devices: int) -> Iterator[tuple[Sequence[T], int]]:
    """Yields the examples of each call, and the size to pad them to.

    JAX compiles each size anew, so a device gets only two: a power of two, and 1 for a small rest.
    """
    size = devices << max((most // devices).bit_length() - 1, 0)
    for first in range(0, len(examples), size):
        part = examples[first : first + size]
        step = size if 2 * len(part) > size else devices
        yield from ((part[at : at + step], step) for at in range(0, len(part), step))
