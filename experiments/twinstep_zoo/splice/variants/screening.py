"""Decides which records can be scored, and accounts for the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TextIO

from twinstep import UsageError, terminal
from twinstep.errors import listing
from twinstep.files import spreadsheet_text
from twinstep_zoo.splice.data.fasta import LETTERS
from twinstep_zoo.splice.variants.assembly import Assembly
from twinstep_zoo.splice.variants.settings import VariantSettings
from twinstep_zoo.splice.variants.transcripts import Transcript
from twinstep_zoo.splice.variants.vcf import Variant, Vcf

_MISSING = "whose contig is missing from the genome"
_MISMATCH = "whose REF differs from the genome"
_NO_ALT = "without an ALT"
_NEAR_END = "too near the end of their contig"
_LONG_REF = "whose REF is too long"
_LONG_ALT = "with an allele that is too long"
_SHOWN = 5
"""Sets how many records of each kind are named on the terminal."""
_ENOUGH_RECORDS = 10
"""Sets how many records it takes to tell a wrong genome from a few wrong records."""


@dataclass
class Screen:
    vcf: Vcf
    assembly: Assembly
    settings: VariantSettings
    context: int
    longest_allele: int
    speaks: bool
    """Says whether the first faults of each kind are printed as they are found."""
    table: TextIO | None = None
    records: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    absent: dict[str, None] = field(default_factory=dict)
    fits: Counter[bool] = field(default_factory=Counter)
    """Counts the REFs that tell of the build, by whether the genome has them."""

    def genes(self, chunk: Sequence[Variant]) -> list[list[Transcript]]:
        """Returns the genes to score each record in."""
        self.records += len(chunk)
        return [self._genes(variant) for variant in chunk]

    def check_build(self) -> None:
        """Refuses the genome if too many REFs so far differ, as the rest then fit by chance."""
        compared, wrong = self.fits.total(), self.fits[False]
        if compared >= _ENOUGH_RECORDS and wrong > self.settings.max_mismatch * compared:
            raise UsageError(
                f"In {self.vcf.name}, {wrong:,} of {compared:,} REFs differ from "
                f"{self.settings.genome}, so it is probably of another build. Use the genome that "
                "the variants were called against, or score the others with model.max_mismatch=1."
            )

    def check_header(self) -> None:
        """Warns of contigs whose declared lengths are not the genome's."""
        records = self.assembly.records
        differing = [
            f"{name} has {length:,} bases and not {records[contig].length:,}"
            for name, length in self.vcf.contig_lengths().items()
            if (contig := self.assembly.contig(name)) and records[contig].length != length
        ]
        if differing and self.speaks:
            terminal.warn(
                f"{self.vcf.name} may be of another build than {self.settings.genome}. By its "
                f"header, {listing(differing, 2)}."
            )

    def finish(self) -> None:
        """Refuses a file that has nothing to do with the genome, and sums up each kind of fault."""
        self.check_build()
        on_none = self.faults[_MISSING] == self.records >= _ENOUGH_RECORDS
        if on_none and self.settings.max_mismatch < 1:
            raise UsageError(
                f"The records of {self.vcf.name} lie on {listing(self.absent, 4)}, but "
                f"{self.settings.genome} has {listing(self.assembly.records, 4)}. Rename the "
                "contigs, or go on with model.max_mismatch=1."
            )
        for kind, count in self.faults.items() if self.speaks else ():
            more = {
                _MISSING: f" It lacks {listing(self.absent, 4)}.",
                _MISMATCH: " Check that both are of one build.",
            }.get(kind, "")
            if count > _SHOWN and not self.settings.skipped:
                more += " model.skipped=FILE lists them all."
            terminal.warn(f"Records {kind}: {count:,} of {self.records:,}.{more}")

    def _genes(self, variant: Variant) -> list[Transcript]:
        position, ref, distance = variant.position, variant.ref, self.settings.distance
        if not (contig := self.assembly.contig(variant.contig)):
            self.absent[variant.contig] = None
            return self._note(variant, _MISSING, f"the genome has no contig {variant.contig}")
        length, reach = self.assembly.records[contig].length, self.context // 2 + distance
        # Records outside genes tell as much about the build. The N of structural variants does not.
        fits = position in (0, length + 1) or self.assembly.has(contig, position, ref)
        if not ref.strip("ACGTacgt"):
            self.fits[fits] += 1
        if not fits:
            bases = "".join(
                LETTERS[code] for code in self.assembly.codes(contig, position, len(ref))
            )
            has = f"has {_short(bases)}" if bases else f"ends at {length:,}"
            return self._note(variant, _MISMATCH, f"REF is {_short(ref)}, but the genome {has}")
        if not (genes := self.assembly.genes_at(contig, position)):
            return []
        if not variant.alts:
            return self._note(variant, _NO_ALT, "there is no ALT")
        if not reach < position <= length - reach:
            return self._note(variant, _NEAR_END, f"the contig ends within {reach:,} bases")
        if len(ref) > 2 * distance:
            reason = f"REF has {len(ref):,} bases, over twice model.distance={distance}"
            return self._note(variant, _LONG_REF, reason)
        if len(ref) == 1 and any(
            is_bases(a) and len(a) > self.longest_allele for a in variant.alts
        ):
            self._note(variant, _LONG_ALT, f"an allele has over {self.longest_allele:,} bases")
        return genes

    def _note(self, variant: Variant, kind: str, reason: str) -> list[Transcript]:
        self.faults[kind] += 1
        if self.speaks and self.faults[kind] <= _SHOWN:
            place = self.vcf.place(variant.number, variant.contig, variant.position)
            terminal.warn(f"{place}: {reason}, so it is not scored.")
        if self.table:
            cells = variant.number, spreadsheet_text(variant.contig), variant.position, reason
            print(*cells, sep="\t", file=self.table)
        return []


def is_bases(allele: str) -> bool:
    """Says whether an allele is spelled out, unlike `*`, `<DEL>` and breakends."""
    return allele.isascii() and allele.isalpha()


def _short(bases: str) -> str:
    return bases if len(bases) <= 30 else f"{bases[:30]}…"
