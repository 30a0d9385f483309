"""Reads GTF and GFF3.

Transcripts that overlap on one strand become one gene with the introns of them all.
"""

import contextlib
import itertools
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from twinstep import UsageError
from twinstep.errors import listing
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.rows import Row

STRAND = 6

_EXON, _CODING, _MATCH_PART, _MATCH = range(4)
_RANKS = {
    _EXON: r"(pseudogenic_|noncoding_)?exon",
    _CODING: r"cds|.*utr|(start|stop)_codon",
    _MATCH_PART: r"match_part|hsp",
    _MATCH: r"(.*_)?match",
}
"""Ranks the row types that can represent exons. A transcript uses only the best rank it has."""
_KIND = re.compile("|".join(f"(?P<rank{rank}>{kinds})" for rank, kinds in _RANKS.items()), re.I)
_ATTRIBUTE = re.compile(r'(\w+)(?:\s*=\s*|\s+)(?:"([^"]*)"|([^;]*))')
_TRANSCRIPT_KEYS = ("Parent", "transcript_id", "transcriptId", "ID", "gene_id", "Target", "name")
_LEFT_OUT = {
    "rows that name no transcript": "transcript = ''",
    "rows without a strand": "strand NOT IN ('+', '-')",
    "alignment rows, as there are gene models": (
        f"rank > {_CODING} AND (SELECT min(rank) FROM parts) <= {_CODING}"
    ),
}


def genes(rows: Iterable[Row]) -> tuple[list[Gene], list[str]]:
    # Rows come in any order and by the million, so a temporary database sorts them on disk.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE parts (sequence, strand, transcript, rank, low, high, name)")
        database.executemany("INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?, ?)", _parts(rows))
        notes = []
        for what, condition in _LEFT_OUT.items():
            if count := database.execute(f"DELETE FROM parts WHERE {condition}").rowcount:
                notes.append(f"Left out {count:,} {what}.")
        parts = database.execute("SELECT * FROM parts ORDER BY 1, 2, 3, 4, 5")
        strands = itertools.groupby(_transcripts(parts), lambda each: (each.sequence, each.strand))
        return [gene for _, transcripts in strands for gene in _merged(transcripts)], notes


def _parts(rows: Iterable[Row]) -> Iterator[tuple[str, str, str, int, int, int, str]]:
    others: Counter[str] = Counter()
    found = False
    for row in rows:
        if not row.has_strand(STRAND):
            raise row.error("a row should have nine columns, with the strand in the seventh.")
        if not (kind := _KIND.fullmatch(row.cell(2))):
            others[row.cell(2)] += 1
            continue
        found, rank = True, int(str(kind.lastgroup).removeprefix("rank"))
        text = " ".join(row.cells[8:])
        attributes = {key: (a or b).strip() for key, a, b in _ATTRIBUTE.findall(text)}
        name = attributes.get("gene_name") or attributes.get("gene") or attributes.get("gene_id")
        sequence, span = unquote(row.cell(0)), row.span(3)
        for transcript in _transcript_names(row, attributes, rank):
            yield sequence, row.cell(STRAND), transcript, rank, *span, name or transcript
    if not found:
        raise UsageError(
            f"{row.path} has no exon, CDS or alignment match rows, only {listing(others)}."
        )


def _transcript_names(row: Row, attributes: dict[str, str], rank: int) -> list[str]:
    # The rows of one alignment share their ID, while a parent may hold several alignments.
    for key in ("ID", *_TRANSCRIPT_KEYS) if rank == _MATCH else _TRANSCRIPT_KEYS:
        if value := attributes.get(key):
            if key == "Parent":
                return [each.strip() for each in value.split(",")]
            return [value.split()[0] if key == "Target" else value]
    # In the oldest GFF version, the ninth column holds only a group's name.
    return [row.cell(8) if re.fullmatch(r"\w[^\s=]*", row.cell(8)) else ""]


def _transcripts(parts: Iterable[tuple]) -> Iterator[Gene]:
    for (sequence, strand, _), group in itertools.groupby(parts, lambda part: part[:3]):
        (*_, best, start, end, name), *others = group
        introns = []
        for *_, rank, low, high, _ in others:
            if rank == best:
                if low > end + 1:
                    introns.append((end, low))
                end = max(end, high)
        yield Gene(name, sequence, strand, start, end, tuple(introns))


def _merged(transcripts: Iterable[Gene]) -> list[Gene]:
    loci: list[Gene] = []
    for each in sorted(transcripts, key=lambda transcript: transcript.start):
        if loci and each.start <= loci[-1].end:
            introns = tuple(sorted({*loci[-1].introns, *each.introns}))
            loci[-1] = replace(loci[-1], end=max(loci[-1].end, each.end), introns=introns)
        else:
            loci.append(each)
    return loci
