"""Decides which genes are trained on and which are held out. Overlapping genes stay together."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np

from twinstep import Dataset, UsageError
from twinstep.datasets import shuffled
from twinstep.errors import suggest
from twinstep.settings import OPERATIONAL, Count, Fraction
from twinstep_zoo.splice.data.fasta import Record
from twinstep_zoo.splice.data.fit import aliases, resolve
from twinstep_zoo.splice.data.genes import Gene

T = TypeVar("T")
Locus = list[Gene]


@dataclass(frozen=True, kw_only=True)
class ThreeWay(Dataset):
    """Holds the settings that split a dataset into training, validation and test data."""

    validation_fraction: Fraction = 0.1
    """Sets the share of the loci, or of an HDF5 file's chunks, that is drawn for validation."""
    split_seed: Count = 0
    """Seeds that draw. It is separate from `seed`, so that an ensemble's runs share a split."""
    evaluate: Annotated[Literal["validation", "test"], OPERATIONAL] = "validation"
    """Chooses the held-out split that is evaluated. With `test`, no metric may steer the run."""

    def by_chance(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Splits `items` at random into training and validation items, keeping their order.

        Training gets the first ⌊(1 − `validation_fraction`) · count⌋ of a seeded shuffle.
        """
        order = shuffled(np.arange(len(items)), len(items), self.split_seed, "split")
        kept = math.floor((1 - self.validation_fraction) * len(items) + 1e-9)
        return _divided(items, (np.argsort(order) >= kept).tolist())


@dataclass(frozen=True)
class Region:
    sequence: str
    start: int = 1
    end: float = math.inf

    @classmethod
    def parse(cls, text: str, records: Mapping[str, Record], key: str) -> "Region":
        known = aliases(records)
        if name := resolve(text, known):
            return cls(name)
        match = re.fullmatch(r"(.+):(\d[\d,_]*)-(\d[\d,_]*)", text)
        if match and (name := resolve(match[1], known)):
            return cls(name, *(int(re.sub("[,_]", "", each)) for each in match.groups()[1:]))
        raise UsageError(
            f"{key}: {text} should be a sequence of the genome, or NAME:START-END. "
            + suggest(text.partition(":")[0], records)
        )

    def holds(self, locus: Locus) -> bool:
        return locus[0].sequence == self.sequence and self.start <= locus[0].start <= self.end


def loci(genes: Sequence[Gene]) -> list[Locus]:
    """Groups the genes that overlap on either strand. `genes` must be in the genome's order."""
    groups: list[Locus] = []
    end = 0
    for gene in genes:
        if not groups or gene.sequence != groups[-1][0].sequence or gene.start > end:
            groups.append([])
            end = 0
        groups[-1].append(gene)
        end = max(end, gene.end)
    return groups


def by_region(
    groups: Sequence[Locus], places: Sequence[str], records: Mapping[str, Record], key: str
) -> tuple[list[Locus], list[Locus]]:
    """Returns the loci that start outside all of `places`, and those that start inside one."""
    regions = [Region.parse(text, records, key) for text in places]
    for text, region in zip(places, regions, strict=True):
        if not any(map(region.holds, groups)):
            raise UsageError(f"{key}: no gene starts in {text}, or all are already held out.")
    return _divided(groups, [any(each.holds(locus) for each in regions) for locus in groups])


def copies_of(
    trained: Sequence[Gene], held: Sequence[Gene], file: Path, records: Mapping[str, Record]
) -> set[Gene]:
    """Returns the held-out genes that have introns, and the very bases of a training gene.

    Assemblies repeat genes on alternative contigs, and on X and Y.
    """

    def digest(gene: Gene) -> bytes:
        bases = gene.bases(file, records[gene.sequence])
        return hashlib.sha256(bases.read(0, gene.length).tobytes()).digest()

    trained, held = ([gene for gene in genes if gene.introns] for genes in (trained, held))
    lengths = {gene.length for gene in trained} & {gene.length for gene in held}
    known = {digest(gene) for gene in trained if gene.length in lengths}
    return {gene for gene in held if gene.length in lengths and digest(gene) in known}


def _divided(items: Sequence[T], held_out: Sequence[bool]) -> tuple[list[T], list[T]]:
    pairs = list(zip(items, held_out, strict=True))
    return [item for item, out in pairs if not out], [item for item, out in pairs if out]
