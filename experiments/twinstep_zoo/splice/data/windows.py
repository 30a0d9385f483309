"""Defines the data sources that cut windows from the unpacked genome on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Batch, Draws
from twinstep_zoo.splice.data.fasta import Record
from twinstep_zoo.splice.data.genes import Gene, window

_SHOWN_BASES = 20_000


class GeneWindows:
    """Provides all windows of some genes, in order. A batch has `sequence` and `labels`."""

    def __init__(
        self,
        genes: Sequence[Gene],
        file: Path,
        records: Mapping[str, Record],
        length: int,
        context: int,
    ) -> None:
        self.genes, self._file, self._records = genes, file, records
        self._length, self._context = length, context
        self._firsts = np.cumsum([0, *(-(-gene.length // length) for gene in genes)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, indices: np.ndarray, draws: Draws | None = None) -> Batch:
        sequences, labels = [], []
        for index in indices:
            owner = int(np.searchsorted(self._firsts, index, side="right")) - 1
            gene, number = self.genes[owner], int(index - self._firsts[owner])
            bases = gene.bases(self._file, self._records[gene.sequence])
            sequences.append(window(bases, number, self._length, self._context))
            labels.append(gene.labels(number * self._length, (number + 1) * self._length))
        return {"sequence": np.stack(sequences), "labels": np.stack(labels)}

    def with_sites(self) -> np.ndarray:
        """Returns the indices of the windows that have an acceptor or a donor."""
        found = [
            first + at // self._length
            for gene, first in zip(self.genes, self._firsts, strict=False)
            for at in gene.sites().values()
        ]
        return np.unique(np.concatenate(found))

    def showcase(self) -> tuple[str, Batch]:
        """Returns a title and the windows of one gene to plot.

        It prefers the first gene that is short and has several introns.
        """
        fits = [len(gene.introns) >= 4 and gene.length <= _SHOWN_BASES for gene in self.genes]
        number = int(np.argmax(fits if any(fits) else [bool(g.introns) for g in self.genes]))
        gene, (first, stop) = self.genes[number], self._firsts[number : number + 2]
        title = f"{gene.name}, {gene.sequence}:{gene.start:,}-{gene.end:,} ({gene.strand})"
        return title, self.read(np.arange(first, stop)[: -(-_SHOWN_BASES // self._length)])


@dataclass(frozen=True)
class Thinned:
    """Provides every window with a site, and in each epoch a fresh sample of the others."""

    source: GeneWindows
    with_sites: np.ndarray
    others: np.ndarray
    drawn: int

    @classmethod
    def of(cls, source: GeneWindows, share: float) -> "Thinned | GeneWindows":
        with_sites = source.with_sites()
        others = np.setdiff1d(np.arange(len(source)), with_sites)
        drawn = round(share * len(others))
        return source if drawn == len(others) else cls(source, with_sites, others, drawn)

    def __len__(self) -> int:
        return len(self.with_sites) + self.drawn

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        windows = self.others[draws.integers("background", len(self.others))]
        fixed = indices < len(self.with_sites)
        windows[fixed] = self.with_sites[indices[fixed]]
        return self.source.read(windows)
