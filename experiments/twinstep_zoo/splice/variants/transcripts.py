"""Reads the genes that variants are scored in, with their symbols and exon boundaries."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from twinstep_zoo.splice.data import gff, gff_rows, table
from twinstep_zoo.splice.data.annotation import read_rows
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.rows import Row


@dataclass(frozen=True, slots=True)
class Transcript(Gene):
    boundaries: tuple[int, ...] = ()
    """Lists the first and the last base of every exon, in ascending order."""

    def nearest_boundary(self, position: int) -> int:
        """Returns the offset of the nearest boundary, and the lower one of two."""
        return min(self.boundaries, key=lambda each: abs(each - position)) - position


def read_transcripts(path: Path) -> tuple[list[Transcript], list[str]]:
    """Returns the genes, and warnings. A table keeps its order, and GTF or GFF is sorted."""
    strand, rows = read_rows(path)
    if strand == table.PACKAGE_STRAND:
        return [_of_package(row) for row in rows], []
    if strand == table.TRAINING_STRAND:
        return [_of_gene(table.training_gene(row)) for row in rows], []
    symbols = _Symbols()
    isoforms, notes = gff.transcripts(symbols.noted(rows))
    return _merged(_of_gene(replace(each, name=symbols.of(each.name))) for each in isoforms), notes


def _of_gene(gene: Gene, boundaries: Iterable[int] = ()) -> Transcript:
    ends = set(boundaries) or {gene.start, gene.end, *(at for each in gene.introns for at in each)}
    symbol = re.sub(r"[\s;,=|]", lambda found: quote(found[0]), gene.name)  # They separate INFO.
    place = gene.sequence, gene.strand, gene.start, gene.end
    return Transcript(symbol, *place, gene.introns, boundaries=tuple(sorted(ends)))


def _of_package(row: Row) -> Transcript:
    ends = (at for start, end in row.pairs(5) for at in (start + 1, end))
    return _of_gene(table.package_gene(row), ends)


class _Symbols:
    """Finds the gene of a GFF3 transcript, whose exons may name nothing but their `Parent`."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def noted(self, rows: Iterable[Row]) -> Iterator[Row]:
        dialect = gff_rows.Dialect(format_1=False)
        for row in rows:
            if "ID=" in row.cell(8) and dialect.rank(row.cell(2)) in (None, gff_rows.WHOLE):
                given = dialect.attributes(row)
                if (key := given.get("ID")) and "Parent" in given:
                    self._parents[key] = given["Parent"].partition(",")[0]
                elif key and (name := given.get("gene_name") or given.get("Name")):
                    self._names[key] = name
            yield row

    def of(self, name: str) -> str:
        gene = self._parents.get(name, name)
        return unquote(self._names.get(gene, gene))


def _merged(isoforms: Iterable[Transcript]) -> list[Transcript]:
    """Joins each gene's overlapping isoforms. Unlike in training, different genes stay apart."""
    genes: dict[tuple[str, str, str], list[Transcript]] = {}
    for each in sorted(isoforms, key=lambda isoform: isoform.start):
        loci = genes.setdefault((each.sequence, each.strand, each.name), [])
        if loci and each.start <= (last := loci[-1]).end:
            loci[-1] = replace(
                last,
                end=max(last.end, each.end),
                introns=tuple(sorted({*last.introns, *each.introns})),
                boundaries=tuple(sorted({*last.boundaries, *each.boundaries})),
            )
        else:
            loci.append(each)
    return sorted((each for loci in genes.values() for each in loci), key=lambda gene: gene.start)
