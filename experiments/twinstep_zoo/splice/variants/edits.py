"""Defines an allele's edit of a gene, and turns its predictions into SpliceAI's scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from twinstep_zoo.splice.data.fasta import LETTERS, Bases, reverse_complement
from twinstep_zoo.splice.data.genes import SITES
from twinstep_zoo.splice.variants.transcripts import Transcript

_CODES = bytes(max(LETTERS.find(chr(byte).upper()), 0) for byte in range(256))
"""Reads every letter but A, C, G and T as N."""


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """Replaces some of a gene's bases. Indices count from the gene's 5′ end, on its own strand."""

    gene: Transcript
    bases: Bases
    position: int
    """Holds the record's POS."""
    centre: int
    """Holds the index of POS, which on the reverse strand is the last base to be replaced."""
    start: int
    stop: int
    allele: np.ndarray

    @classmethod
    def of(cls, gene: Transcript, bases: Bases, position: int, ref: str, alt: str) -> Self:
        allele = np.frombuffer(alt.encode().translate(_CODES), np.uint8)
        if not bases.reverse:
            at = position - gene.start
            return cls(gene, bases, position, at, at, at + len(ref), allele)
        at = gene.end - position
        return cls(gene, bases, position, at, at + 1 - len(ref), at + 1, reverse_complement(allele))

    @property
    def growth(self) -> int:
        """Returns how many bases are inserted. A deletion gives a negative number."""
        return len(self.allele) - (self.stop - self.start)

    def read(self, first: int, count: int) -> np.ndarray:
        """Returns codes of the edited gene, whose indices are unchanged before the edit."""
        origin = min(first, self.start)
        codes = self.bases.read(origin, first + count + self.stop - self.start)
        parts = codes[: self.start - origin], self.allele, codes[self.stop - origin :]
        return np.concatenate(parts)[first - origin :][:count]

    def scores(self, reference: np.ndarray, alternative: np.ndarray, mask: bool) -> str:
        """Returns the four scores and their four offsets, as they stand in the VCF.

        Both arguments hold probabilities along the gene's strand. The reference has POS in its
        middle row, and the alternative has `growth` rows more.
        """
        if self.bases.reverse:
            reference, alternative = reference[::-1], alternative[::-1]
        distance = len(reference) // 2
        change = (self._aligned(alternative, distance) - reference)[:, list(SITES.values())]
        # Subtracting from zero, unlike negating, never makes a score of -0.00 out of no change.
        changes = np.stack([change, 0 - change], -1).reshape(len(change), -1)
        scores, offsets = changes.max(0), changes.argmax(0) - distance
        if mask:
            is_annotated = offsets == self.gene.nearest_boundary(self.position)
            scores = scores * (is_annotated == [False, True, False, True])
        return "|".join([*(f"{each:.2f}" for each in scores.tolist()), *map(str, offsets.tolist())])

    def _aligned(self, rows: np.ndarray, distance: int) -> np.ndarray:
        """Gives each deleted base a row of zeros, or POS the maximum over the inserted bases."""
        if self.growth < 0:
            gap = np.zeros((-self.growth, rows.shape[1]), rows.dtype)
            return np.concatenate([rows[: distance + 1], gap, rows[distance + 1 :]])
        if self.growth > 0:
            after = distance + self.growth + 1
            peak = rows[distance:after].max(0, keepdims=True)
            return np.concatenate([rows[:distance], peak, rows[after:]])
        return rows
