"""Reads SpliceAI's two table formats, which have one transcript in each row."""

import itertools

from twinstep.errors import listing
from twinstep.settings import as_number
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.rows import Row

TRAINING_STRAND, PACKAGE_STRAND = 3, 2


def with_notes(genes: list[Gene]) -> tuple[list[Gene], list[str]]:
    """Returns the genes, and a warning of the sites that no window will show."""
    stray = [g.name for g in genes for i in g.introns for at in i if not g.start <= at <= g.end]
    names = listing(dict.fromkeys(stray), 4)
    return genes, [f"Left out {len(stray):,} sites outside their gene: {names}."] * bool(stray)


def training_gene(row: Row) -> Gene:
    """Parses a row of SpliceAI's training table.

    The columns are name, paralog flag, chromosome, strand, start, end, and the introns' left and
    right boundaries.
    """
    if (flag := as_number(row.cell(1))) not in (0, 1):
        raise row.error(f"column 2, the paralog flag, should be 0 or 1, not {row.cell(1)!r}.")
    strand, introns = row.strand(TRAINING_STRAND), tuple(sorted(row.pairs(6)))
    return Gene(row.cell(0), row.sequence(2), strand, *row.span(4), introns, flag == 1)


def package_gene(row: Row) -> Gene:
    """Parses a row of the `spliceai` package's table, whose starts count from 0.

    The columns are name, chromosome, strand, start, end, exon starts and exon ends.
    """
    exons = itertools.pairwise(sorted(row.pairs(5)))
    introns = tuple((before[1], after[0] + 1) for before, after in exons)
    strand, span = row.strand(PACKAGE_STRAND), row.span(3, first_base=0)
    return Gene(row.cell(0), row.sequence(1), strand, *span, introns)
