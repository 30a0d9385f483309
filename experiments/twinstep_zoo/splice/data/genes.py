"""Defines a gene, and cuts windows of bases and labels from it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep_zoo.splice.data.fasta import Bases, Record

SITES = {"acceptor": 1, "donor": 2}
"""Gives the class index of each kind of site. Class 0 is neither kind."""
_ONE_HOT = np.eye(5, 4, -1, np.int8)


@dataclass(frozen=True, slots=True)
class Gene:
    """Describes a gene. Coordinates are 1-based, inclusive and on the forward strand."""

    name: str
    sequence: str
    strand: str
    start: int
    end: int
    introns: tuple[tuple[int, int], ...]
    """Holds the last exonic base before each intron, and the first one after it."""
    paralog: bool = False

    @property
    def length(self) -> int:
        return self.end - self.start + 1

    def bases(self, file: Path, record: Record) -> Bases:
        return Bases(file, record.offset + self.start - 1, self.length, self.strand == "-")

    def sites(self) -> dict[str, np.ndarray]:
        """Returns the distinct positions of each kind of site, counted from the gene's 5′ end."""
        left, right = np.array(self.introns, np.int64).reshape(-1, 2).T
        if self.strand == "+":
            found = {"donor": left - self.start, "acceptor": right - self.start}
        else:
            found = {"donor": self.end - right, "acceptor": self.end - left}
        return {kind: np.unique(at[(at >= 0) & (at < self.length)]) for kind, at in found.items()}

    def labels(self, start: int, stop: int) -> np.ndarray:
        """Returns one-hot labels for the positions from `start` to `stop`.

        Rows past the gene's end are zero, and so are all rows of a gene without introns.
        """
        rows = np.zeros((stop - start, 3), np.int8)
        rows[: self.length - start, 0] = bool(self.introns)
        # Acceptors come last, so that an exon of one base is labelled as in the paper's code.
        for kind, at in self.sites().items():
            rows[at[(at >= start) & (at < stop)] - start] = np.eye(3)[SITES[kind]]
        return rows


def window(bases: Bases, number: int, length: int, context: int) -> np.ndarray:
    """Returns the `length` one-hot bases of window `number`, plus `context` / 2 on each side."""
    codes = bases.read(number * length - context // 2, (number + 1) * length + context // 2)
    return one_hot(codes)


def one_hot(codes: np.ndarray) -> np.ndarray:
    """Adds an axis for A, C, G and T. N is all zeros."""
    return _ONE_HOT.take(codes, 0)
