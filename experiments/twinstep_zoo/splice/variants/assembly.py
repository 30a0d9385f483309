"""Holds the genome and the genes that variants are scored against. Both are read only once."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path

from twinstep import UsageError
from twinstep.caching import IndexBuilder, IndexContents, cache_folder, evenly_spaced, indexed
from twinstep.errors import listing
from twinstep_zoo.splice.data.fasta import Record, encoded
from twinstep_zoo.splice.data.fit import aliases, canonical_share, resolve
from twinstep_zoo.splice.data.prepared import stored, unpacked
from twinstep_zoo.splice.variants.transcripts import Transcript, read_transcripts

_VERSION = 1
"""Raise this when the same files would be read differently."""
_BIN = 1 << 16
_SAMPLED_GENES, _ENOUGH_INTRONS = 200, 20


class Assembly:
    """Looks up bases and genes by the genome's names for its contigs, which `contig` finds."""

    def __init__(self, file: Path, descriptor: int, records: dict[str, Record]) -> None:
        self.file, self._descriptor, self.records = file, descriptor, records
        self.contig = functools.lru_cache(1 << 16)(
            functools.partial(resolve, known=aliases(records))
        )
        self.warnings: list[str] = []
        self._bins: dict[tuple[str, int], list[Transcript]] = {}

    def add(self, gene: Transcript) -> None:
        for number in range(gene.start // _BIN, gene.end // _BIN + 1):
            self._bins.setdefault((gene.sequence, number), []).append(gene)

    def genes_at(self, contig: str, position: int) -> list[Transcript]:
        near = self._bins.get((contig, position // _BIN), ())
        return [gene for gene in near if gene.start <= position <= gene.end]

    def codes(self, contig: str, position: int, count: int) -> bytes:
        """Returns the codes of `count` bases from a 1-based position, or fewer at the end."""
        record = self.records[contig]
        count = min(count, record.length - position + 1) if position else 0
        return os.pread(self._descriptor, count, record.offset + position - 1) if count > 0 else b""

    def has(self, contig: str, position: int, bases: str) -> bool:
        return self.codes(contig, position, len(bases)) == encoded(bases)


@contextlib.contextmanager
def open_assembly(genome: Path, annotation: Path) -> Iterator[Assembly]:
    genes, warnings = _genes(annotation)
    file, records = _genome(genome)
    with file.open("rb") as codes:
        assembly = Assembly(file, codes.fileno(), records)
        placed = [replace(g, sequence=name) for g in genes if (name := assembly.contig(g.sequence))]
        absent = listing(
            dict.fromkeys(g.sequence for g in genes if not assembly.contig(g.sequence)), 4
        )
        if not placed:
            raise UsageError(
                f"{annotation} has genes on {absent}, but {genome} has {listing(records, 4)}. "
                "Take both from one source."
            )
        if count := len(genes) - len(placed):
            warnings.append(f"Left out {count:,} genes on contigs that the genome lacks: {absent}.")
        for gene in placed:
            assembly.add(gene)
        doubts = [
            f"{annotation} may be for another build than {genome}: {each}."
            for each in _doubts(placed, assembly)
        ]
        assembly.warnings = warnings + doubts
        yield assembly


def _doubts(genes: list[Transcript], assembly: Assembly) -> Iterator[str]:
    if stray := [gene.name for gene in genes if gene.end > assembly.records[gene.sequence].length]:
        yield f"{len(stray):,} genes run past their contig's end ({listing(stray, 4)})"
    sample = [genes[number] for number in evenly_spaced(len(genes), _SAMPLED_GENES)]
    if (introns := sum(len(gene.introns) for gene in sample)) >= _ENOUGH_INTRONS:
        share = canonical_share(sample, assembly.file, assembly.records, least=0)
        if share < 0.5:
            yield f"only {share:.0%} of {introns:,} introns read GT..AG, where about 99% should"


def _genome(fasta: Path) -> tuple[Path, dict[str, Record]]:
    store = cache_folder() / "genomes"

    def build(builder: IndexBuilder) -> IndexContents:
        builder.watch(fasta)
        with unpacked(fasta, store) as (partial, records):
            builder.watch(file := stored(partial, records))
        builder.meter.tick()
        return {}, {"file": file.name, "records": {n: astuple(each) for n, each in records.items()}}

    notes = indexed(None, fasta, build, "bases", store, _VERSION, task="Unpacking").notes
    return store / notes["file"], {name: Record(*each) for name, each in notes["records"].items()}


def _genes(annotation: Path) -> tuple[list[Transcript], list[str]]:
    def build(builder: IndexBuilder) -> IndexContents:
        builder.watch(annotation)
        genes, warnings = read_transcripts(annotation)
        builder.meter.tick()
        return {}, {"genes": [astuple(gene) for gene in genes], "warnings": warnings}

    notes = indexed(None, annotation, build, "transcripts", _VERSION).notes
    genes = [
        Transcript(name, contig, strand, start, end, tuple(map(tuple, introns)), False, tuple(ends))
        for name, contig, strand, start, end, introns, _, ends in notes["genes"]
    ]
    return genes, notes["warnings"]
