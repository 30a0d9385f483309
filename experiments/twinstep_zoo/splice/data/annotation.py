"""Reads genes from an annotation file, and detects the file's format from its content."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from twinstep import UsageError
from twinstep_zoo.splice.data import gff, gff_rows, table
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.rows import Row
from twinstep_zoo.splice.data.text import open_text


def read_genes(
    path: Path, encoding: str | None = None, format_1: bool = False
) -> tuple[list[Gene], list[str]]:
    """Returns the genes, and a warning for each kind of row that was left out."""
    strand, rows = read_rows(path, encoding)
    if strand == gff_rows.STRAND:
        return gff.genes(rows, format_1)
    parse = table.training_gene if strand == table.TRAINING_STRAND else table.package_gene
    return table.with_notes([parse(row) for row in rows])


def read_rows(path: Path, encoding: str | None = None) -> tuple[int, Iterator[Row]]:
    """Returns the strand's column, which tells the format, and the rows below any header."""
    rows = _rows(path, encoding)
    if (first := next(rows, None)) and not any(cell[:1].isdigit() for cell in first.cells):
        first = next(rows, None)  # The first row was a header.
    if first is None:
        raise UsageError(f"{path} holds no annotation.")
    for strand in (gff_rows.STRAND, table.TRAINING_STRAND, table.PACKAGE_STRAND):
        if first.has_strand(strand):
            return strand, itertools.chain([first], rows)
    raise first.error(
        "this is not GTF, GFF3 or a SpliceAI table, whose tab-separated columns have the strand "
        f"in seventh, fourth or third place. It starts with {' '.join(first.cells)[:60]!r}."
    )


def _rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            line = line.lstrip("\ufeff").strip()
            if line.startswith((">", "##FASTA")):
                return
            if line and not re.match(r'"?#|(track|browser) ', line):
                yield Row(path, number, [cell.strip() for cell in _cells(line)])


def _cells(line: str) -> list[str]:
    if "\t" not in line:
        return line.split(maxsplit=8)
    if line.startswith('"') or '\t"' in line:
        return next(csv.reader([line], delimiter="\t"))  # Spreadsheets put cells in quotes.
    return line.split("\t")
