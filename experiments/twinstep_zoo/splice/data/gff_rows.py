"""Tells what a row of GTF or GFF stands for, and to which transcript it belongs."""

import functools
import re
from dataclasses import dataclass

from twinstep_zoo.splice.data.rows import Row

STRAND = 6

WHOLE, EXON, CODING, MATCH_PART, MATCH = range(-1, 4)
"""Rank the row types that can represent exons. A transcript uses only the best rank it has."""
_FORMAT_1_RANKS = {
    EXON: r"(pseudogenic_|noncoding_)?exon",
    CODING: r"cds|.*utr|(start|stop)_codon",
    MATCH_PART: r"match_part|hsp",
    MATCH: r"(.*_)?match",
}
# Gene finders name an exon by its place: SNAP has Einit, Exon and Eterm, and geneid has First.
_RANKS = _FORMAT_1_RANKS | {
    WHOLE: r"(.*_)?transcript|(?!mi).*rna",
    EXON: rf"{_FORMAT_1_RANKS[EXON]}|einit|eterm|esngl",
    CODING: rf"{_FORMAT_1_RANKS[CODING]}|utr[35]|.*coding_exon|first|initial|internal|terminal"
    "|single",
}
_ATTRIBUTE = re.compile(r'(\w+)(?:\s*=\s*|\s+)(?:"([^"]*)"|([^;]*))')
_FORMAT_1_KEYS = ("Parent", "transcript_id", "transcriptId", "ID", "gene_id", "Target", "name")
_IN_ANY_CASE = ("transcript_id", "gene_id")
_TRANSCRIPT_KEYS = (
    *("Parent", "parent", "transcript_id", "transcriptId", "transcriptID", "Transcript"),
    *("transcript", "mRNA", "transcript_name"),
)
_GROUP_KEYS = ("Sequence", "CDS", "GenePrediction", "Gene", "gene", "gene_name", "locus_tag")
_KEYS = {
    WHOLE: ("ID", *_TRANSCRIPT_KEYS[2:], "gene_id", "name", *_GROUP_KEYS),
    # An exon's ID is its own, while the rows of one CDS or one alignment share theirs.
    EXON: (*_TRANSCRIPT_KEYS, "gene_id", "Target", "name", *_GROUP_KEYS, "Name", "ID"),
}
_OTHER_KEYS = (*_TRANSCRIPT_KEYS, "ID", "gene_id", "Target", "name", *_GROUP_KEYS)
_GENE_KEYS = ("gene_id", "geneID", "locus_tag", "Gene", "gene", "gene_name")
_EXON_NAME = re.compile(r"(?i)(e|ex|exon|cds)?[\W_]*\d*")
"""Matches a `Name` that exons of any transcript may have."""
_PLACEHOLDERS = frozenset(("", ".", "-", "na", "n/a", "nan", "none", "null", "unknown"))


@dataclass(frozen=True)
class Dialect:
    format_1: bool
    """Keeps to the fewer types and keys with which a run of format 1 began."""

    def rank(self, kind: str) -> int | None:
        return _rank(kind, self.format_1)

    def attributes(self, row: Row) -> dict[str, str]:
        pairs = ((k, (a or b).strip()) for k, a, b in _ATTRIBUTE.findall(" ".join(row.cells[8:])))
        if self.format_1:
            return dict(pairs)
        given = ((key, text) for key, text in pairs if text.lower() not in _PLACEHOLDERS)
        return {k.lower() if k.lower() in _IN_ANY_CASE else k: text for k, text in given}

    def transcripts(self, row: Row, attributes: dict[str, str], rank: int) -> tuple[list[str], str]:
        """Returns the row's transcripts, and the key that names them."""
        keys = _FORMAT_1_KEYS if self.format_1 else _KEYS.get(rank, _OTHER_KEYS)
        if rank == WHOLE and "=" not in row.cell(8).partition(" ")[0]:
            keys = *keys[1:], "ID"  # In GTF, exons name their transcript_id, and never its ID.
        # The rows of one alignment share their ID, while a parent may hold several alignments.
        for key in ("ID", *keys) if rank == MATCH else keys:
            if (value := attributes.get(key)) and not (
                key == "Name" and _EXON_NAME.fullmatch(value)
            ):
                if key.lower() == "parent":
                    return [each.strip() for each in value.split(",")], key
                return [value.split()[0] if key == "Target" else value], key
        # In the oldest GFF version, the ninth column holds only a group's name.
        return [row.cell(8) if re.fullmatch(r"\w[^\s=]*", row.cell(8)) else ""], ""

    def identity(self, row: Row, attributes: dict[str, str], rank: int) -> tuple[str, str]:
        """Returns the row's gene and its exon's number, as far as they are given."""
        if self.format_1 or "Parent" in attributes:
            return "", ""
        gene = next((attributes[key] for key in _GENE_KEYS if key in attributes), "")
        # A codon or a UTR shares the number of the exon that it lies in.
        is_numbered = rank == EXON or row.cell(2).lower() == "cds"
        return gene, attributes.get("exon_number", "") * is_numbered


@functools.lru_cache(1024)
def _rank(kind: str, format_1: bool) -> int | None:
    ranks = _FORMAT_1_RANKS if format_1 else _RANKS
    return next((rank for rank, kinds in ranks.items() if re.fullmatch(kinds, kind, re.I)), None)
