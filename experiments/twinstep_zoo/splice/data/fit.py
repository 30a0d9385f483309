"""Checks that an annotation fits a genome, by sequence names, lengths and the introns' ends."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from twinstep import UsageError
from twinstep.errors import listing
from twinstep_zoo.splice.data.fasta import LETTERS, Bases, Record
from twinstep_zoo.splice.data.genes import Gene

_STRAY_SHARE = 0.001
"""Sets the share of genes that may run past an end, such as a circular sequence's origin."""
_ENOUGH_INTRONS, _DIAGNOSED_GENES = 20, 200


def aliases(names: Collection[str]) -> dict[str, str]:
    """Returns a table in which `resolve` finds each name, so that `chr1` also matches `1`."""
    return {_bare(name): name for name in names} | {name: name for name in names}


def resolve(name: str, known: Mapping[str, str]) -> str | None:
    return known.get(name) or known.get(_bare(name))


def _bare(name: str) -> str:
    bare = re.sub(r"^chr(om(osome)?)?_?", "", name.lower())
    return " mt" if bare == "m" else f" {bare}"  # The space prevents a clash with a real name.


def placed(genes: Sequence[Gene], records: Mapping[str, Record]) -> tuple[list[Gene], list[str]]:
    """Returns the genes that lie on the genome, and warnings about the others.

    The returned genes use the genome's sequence names. Too many mismatches are an error.
    """
    known, notes = aliases(records), []
    names = {gene.sequence: resolve(gene.sequence, known) for gene in genes}
    found = [replace(gene, sequence=name) for gene in genes if (name := names[gene.sequence])]
    if absent := [name for name, match in names.items() if not match]:
        matched = {gene.sequence for gene in found}
        bare = [name for name in records if name not in matched]
        annotated = sum(records[name].length for name in matched)
        # Either file may be a part of the other, but they cannot both be mostly unmatched.
        if 2 * len(found) < len(genes) and annotated < sum(records[n].length for n in bare):
            raise UsageError(
                f"The sequence names differ: the annotation has {listing(absent, 4)}, and the "
                f"genome has {listing(bare, 4)}. Take both from one source, or rename them."
            )
        notes.append(
            f"Left out {len(genes) - len(found):,} genes on sequences that the genome lacks: "
            f"{listing(absent, 4)}."
        )
    if stray := [gene for gene in found if gene.end > records[gene.sequence].length]:
        gene = max(stray, key=lambda each: each.end - records[each.sequence].length)
        what = (
            f"{len(stray):,} genes that run past their sequence's end: {gene.name} ends at "
            f"{gene.end:,}, but {gene.sequence} has {records[gene.sequence].length:,} bases."
        )
        if len(stray) > _STRAY_SHARE * len(found):
            raise UsageError(
                f"The annotation has {what} It is for another assembly, or the genome is cut short."
            )
        notes.append(f"Left out {what}")
    return [gene for gene in found if gene.end <= records[gene.sequence].length], notes


def canonical_share(
    genes: Sequence[Gene], file: Path, records: Mapping[str, Record], least: float
) -> float:
    """Returns the share of introns that read GT..AG.

    A share below `least` is an error, whether overall or on one sequence with enough introns.
    """
    introns: Counter[str] = Counter()
    canonical: Counter[str] = Counter()
    for gene in genes:
        introns[gene.sequence] += len(gene.introns)
        canonical[gene.sequence] += _canonical(gene, file, records)
    if not introns.total():
        raise UsageError(
            f"None of the annotation's {len(genes):,} genes has an intron. The exons of a "
            "transcript must have a strand, and share their Parent or transcript_id."
        )
    checked_alone = [[name] for name, count in introns.items() if count >= _ENOUGH_INTRONS]
    for names in (list(introns), *checked_alone):
        good, count = (sum(each[name] for name in names) for each in (canonical, introns))
        if good < least * count:
            sample = [gene for gene in genes if gene.introns and gene.sequence in names]
            raise UsageError(
                f"Only {good / count:.1%} of {count:,} introns on {listing(names, 4)} read GT..AG, "
                f"where about 99% should. {_diagnosis(sample[:_DIAGNOSED_GENES], file, records)} "
                "If the introns really are so unusual, lower dataset.min_canonical."
            )
    return canonical.total() / introns.total()


def _canonical(gene: Gene, file: Path, records: Mapping[str, Record]) -> int:
    record = records[gene.sequence]
    bases = Bases(file, record.offset, record.length)
    motif = [LETTERS.index(letter) for letter in ("GTAG" if gene.strand == "+" else "CTAC")]
    return sum(
        [*bases.read(left, left + 2), *bases.read(right - 3, right - 1)] == motif
        for left, right in gene.introns
        if right - left > len(motif)
    )


def _diagnosis(genes: Sequence[Gene], file: Path, records: Mapping[str, Record]) -> str:
    """Returns a sentence on the likely cause, found by trying out fixes for common mistakes."""

    def moved(ends: int, starts: int) -> list[Gene]:
        return [
            replace(gene, introns=tuple((a + ends, b + starts) for a, b in gene.introns))
            for gene in genes
        ]

    mends = {
        "They fit the other strand: the strands are swapped.": [
            replace(gene, strand="-" if gene.strand == "+" else "+") for gene in genes
        ],
        "They fit if exons start one base later: starts count from 0, as in BED.": moved(0, 1),
        "They fit one base later: coordinates count from 0, not from 1.": moved(1, 1),
        "They fit one base earlier: coordinates are too high by 1.": moved(-1, -1),
        "They fit one base further out: the boundaries are intronic, not exonic.": moved(-1, 1),
    }
    count = sum(len(gene.introns) for gene in genes)
    for cause, mended in mends.items():
        if 2 * sum(_canonical(gene, file, records) for gene in mended) > count:
            return cause
    return "The annotation is for another assembly, or for another stretch of the sequence."
