"""Reads GTF, GFF2 and GFF3.

Transcripts that overlap on one strand become one gene with the introns of them all.
"""

import contextlib
import itertools
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from twinstep import UsageError
from twinstep.errors import listing
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.gff_rows import CODING, STRAND, WHOLE, Dialect
from twinstep_zoo.splice.data.rows import Row

_LEFT_OUT = {
    "rows that name no transcript": "transcript = ''",
    "rows without a strand": "strand NOT IN ('+', '-')",
    "alignment rows, as there are gene models": (
        f"rank > {CODING} AND (SELECT min(rank) FROM parts WHERE rank != {WHOLE}) <= {CODING}"
    ),
}
_NO_EXONS = "Left out {:,} transcripts that have no exon or CDS rows"
_REUSED = "Kept apart the separate loci that share each of {:,} transcript names"
_LONG_INTRON = 200_000
"""Sets the length past which an intron is doubted. The built-in fly genes reach about 110,000."""
_UNBRIDGED = (
    f"Kept an intron of over {_LONG_INTRON:,} bases that no transcript row spans. If separate loci "
    "share a name, rename them or add mRNA rows. That concerns {:,} transcripts"
)
_BY_NAME = "Joined exons without a Parent by their Name, into {:,} transcripts"
_ALONE = (
    "Found no Parent or transcript_id that joins {:,} exon or CDS rows to others, so each is a "
    "transcript without introns"
)
_IMPLIED = re.compile(r"(?i).*gene|intron|region|chromosome|contig|scaffold")
"""Matches the row types that say nothing which the sequences and exons do not."""


class _Part(NamedTuple):
    sequence: str
    strand: str
    transcript: str
    rank: int
    low: int
    high: int
    name: str
    gene: str
    number: str
    """Holds the exon's number in its transcript, if the row gives it."""
    key: str
    """Holds the attribute that names the transcript."""


def genes(rows: Iterable[Row], format_1: bool = False) -> tuple[list[Gene], list[str]]:
    found, notes = transcripts(rows, format_1)
    strands = itertools.groupby(found, lambda each: (each.sequence, each.strand))
    return [gene for _, isoforms in strands for gene in _merged(isoforms)], notes


def transcripts(rows: Iterable[Row], format_1: bool = False) -> tuple[list[Gene], list[str]]:
    """Returns each transcript on its own, sorted by sequence and strand, and the warnings."""
    others: Counter[str] = Counter()
    notes = []
    # Rows come in any order and by the million, so a temporary database sorts them on disk.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute(f"CREATE TABLE parts ({', '.join(_Part._fields)})")
        insert = f"INSERT INTO parts VALUES ({', '.join('?' * len(_Part._fields))})"
        database.executemany(insert, _parts(rows, Dialect(format_1), others))
        for what, condition in _LEFT_OUT.items():
            delete = f"DELETE FROM parts WHERE rank != {WHOLE} AND {condition}"
            if count := database.execute(delete).rowcount:
                notes.append(f"Left out {count:,} {what}.")
        parts = map(_Part._make, database.execute("SELECT * FROM parts ORDER BY 1, 2, 3, 4, 5"))
        odd: dict[str, list[str]] = {
            what: [] for what in (_NO_EXONS, _REUSED, _UNBRIDGED, _BY_NAME, _ALONE)
        }
        found = list(_transcripts(parts, odd))
    notes += [f"{what.format(len(n))}: {listing(n, 4)}." for what, n in odd.items() if n]
    if unused := {kind: n for kind, n in others.most_common() if not _IMPLIED.fullmatch(kind)}:
        counts = listing(f"{n:,} {kind}" for kind, n in unused.items())
        notes.append(f"Left out {sum(unused.values()):,} rows that are not exons: {counts}.")
    return found, notes


def _parts(rows: Iterable[Row], dialect: Dialect, others: Counter[str]) -> Iterator[_Part]:
    found, wholes = False, set()
    for row in rows:
        if not row.has_strand(STRAND):
            raise row.error("a row should have nine columns, with the strand in the seventh.")
        rank = dialect.rank(row.cell(2))
        if rank is None or (rank == WHOLE and not row.has_span(3)):
            others[row.cell(2)] += 1
            continue
        if rank == WHOLE:
            wholes.add(row.cell(2))
        found |= rank != WHOLE
        attributes = dialect.attributes(row)
        name = attributes.get("gene_name") or attributes.get("gene") or attributes.get("gene_id")
        place, span = (unquote(row.cell(0)), row.cell(STRAND)), row.span(3)
        identity = dialect.identity(row, attributes, rank)
        transcripts, key = dialect.transcripts(row, attributes, rank)
        for transcript in transcripts:
            yield _Part(*place, transcript, rank, *span, name or transcript, *identity, key)
    if not found:
        kinds = listing([*others, *sorted(wholes)])
        raise UsageError(f"{row.path} has no exon, CDS or alignment match rows, only {kinds}.")


def _transcripts(parts: Iterable[_Part], odd: dict[str, list[str]]) -> Iterator[Gene]:
    for (_, _, name), group in itertools.groupby(parts, lambda part: part[:3]):
        rows = list(group)
        wholes, pieces = ([p for p in rows if (p.rank == WHOLE) == is_] for is_ in (True, False))
        if not pieces:
            odd[_NO_EXONS] += [name or "one without a name"]
            continue
        loci = [locus for gene in _by_gene(pieces) for locus in _copies(gene, wholes)]
        odd[_REUSED] += [name] * (len(loci) > 1)
        found, first = list(map(_joined, loci)), pieces[0]
        odd[_UNBRIDGED] += [name] * any(_has_doubtful_intron(each, wholes) for each in found)
        if first.key in ("ID", "Name") and first.rank <= CODING and not wholes:
            odd[_ALONE] += [name] * (len(pieces) == 1)
            odd[_BY_NAME] += [name] * (len(pieces) > 1 and first.key == "Name")
        yield from found


def _has_doubtful_intron(transcript: Gene, wholes: list[_Part]) -> bool:
    return any(
        high - low - 1 > _LONG_INTRON and not any(w.low <= low and high <= w.high for w in wholes)
        for low, high in transcript.introns
    )


def _by_gene(pieces: list[_Part]) -> list[list[_Part]]:
    """Parts the rows of different genes, which a placeholder such as `unknown_1` would join."""
    found: dict[str, list[_Part]] = {}
    first = next((each.gene for each in pieces if each.gene), "")
    for each in pieces:
        found.setdefault(each.gene or first, []).append(each)
    return list(found.values())


def _copies(pieces: list[_Part], wholes: list[_Part]) -> list[list[_Part]]:
    """Parts the best rows of a transcript that the file places several times on one strand.

    That shows in several rows for the whole transcript, or in exon numbers that start again.
    """
    best = [each for each in pieces if each.rank == pieces[0].rank]
    is_numbered = len({each.number for each in best} - {""}) > 1
    copies, numbers, end = [best[:1]], {best[0].number}, best[0].high
    for each in best[1:]:
        bridged = any(whole.low <= end and each.low <= whole.high for whole in wholes)
        apart = len(wholes) > 1 and not bridged and any(w.low > end for w in wholes)
        again = is_numbered and each.number and each.number in numbers
        if each.low > end + 1 and (apart or again):
            copies.append([])
            numbers.clear()
        copies[-1].append(each)
        numbers.add(each.number)
        end = max(end, each.high)
    return copies


def _joined(pieces: list[_Part]) -> Gene:
    first, introns = pieces[0], []
    end = first.high
    for each in pieces[1:]:
        if each.low > end + 1:
            introns.append((end, each.low))
        end = max(end, each.high)
    return Gene(first.name, first.sequence, first.strand, first.low, end, tuple(introns))


def _merged(transcripts: Iterable[Gene]) -> list[Gene]:
    loci: list[Gene] = []
    for each in sorted(transcripts, key=lambda transcript: transcript.start):
        if loci and each.start <= loci[-1].end:
            introns = tuple(sorted({*loci[-1].introns, *each.introns}))
            loci[-1] = replace(loci[-1], end=max(loci[-1].end, each.end), introns=introns)
        else:
            loci.append(each)
    return loci
