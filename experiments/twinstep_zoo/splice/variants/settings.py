"""Defines the settings for scoring variants. None of them is part of a run's identity."""

from dataclasses import dataclass
from typing import Annotated

from twinstep.settings import OPERATIONAL, Folder, Fraction, Positive, Within


@dataclass(frozen=True, kw_only=True)
class VariantSettings:
    genome: Annotated[Folder | None, OPERATIONAL] = None
    """Names the FASTA file that a VCF's variants were called against."""
    annotation: Annotated[Folder | None, OPERATIONAL] = None
    """Names the genes in which variants are scored: SpliceAI's table, GTF or GFF3."""
    distance: Annotated[int, Within(0, 4999), OPERATIONAL] = 50
    """Sets how far from a variant, on either side, gained and lost sites are looked for."""
    mask: Annotated[bool | Annotated[int, Within(0, 1)], OPERATIONAL] = False
    """Zeroes gains at the nearest annotated exon boundary, and losses anywhere else."""
    max_mismatch: Annotated[Fraction, OPERATIONAL] = 0.5
    """A VCF is refused as being of another build if a larger share of its REFs is wrong."""
    skipped: Annotated[Folder | None, OPERATIONAL] = None
    """Names a table to write, which lists every record that a warning counts."""
    alleles_per_call: Annotated[Positive | None, OPERATIONAL] = None
    """Sets how many alleles the devices score at once. By default, it follows from the context."""
