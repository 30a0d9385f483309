"""Defines `dataset=genome`, and the built-in stretch of the fruit fly's genome."""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from twinstep import Data, UsageError, terminal
from twinstep.settings import OPERATIONAL, Count, DataPath, Folder, Fraction, Positive, SettingError
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.prepared import Prepared, prepared
from twinstep_zoo.splice.data.splits import ThreeWay, by_region, loci
from twinstep_zoo.splice.data.windows import GeneWindows, Thinned

FLY = Path(__file__).with_name("fly")


@dataclass(frozen=True, kw_only=True)
class AnnotatedGenome(ThreeWay):
    window: Positive = 5000
    """Sets how many positions one example labels."""
    max_context: Count = 10_000
    """Sets how many bases surround each window, half on each side. A model may use fewer."""
    test: tuple[str, ...] = ()
    """Lists the sequences (`chr1`) or regions (`chr1:1-500000`) in which the test loci start."""
    validation: tuple[str, ...] = ()
    """Lists the same for validation. Without any, `validation_fraction` of the loci are drawn."""
    background: Fraction = 1.0
    """Sets the share of the training windows without a site that each epoch draws."""
    min_canonical: Annotated[Fraction, OPERATIONAL] = 0.5
    """An annotation is refused if a smaller share of its introns reads GT..AG."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for prepared data. The default is `$XDG_CACHE_HOME/twinstep`."""

    def __post_init__(self) -> None:
        if self.max_context % 2:
            raise SettingError(f"max_context={self.max_context} should be even.")
        for key in ("validation_fraction", "split_seed"):
            if self.validation and getattr(self, key) != getattr(ThreeWay, key):
                raise SettingError(f"{key} has no effect when dataset.validation is set.")
        if self.evaluate == "test" and not self.test:
            raise SettingError("evaluate=test needs dataset.test=[NAME,…], the sequences to test.")

    @abstractmethod
    def files(self) -> tuple[Path, Path]:
        """Returns the paths of the FASTA file and of the annotation."""

    def open(self) -> Data:
        self.check()
        genome = prepared(*self.files(), self.min_canonical, self.cache)
        splits = self._split(genome)
        windows = {
            name: GeneWindows(genes, genome.file, genome.records, self.window, self.max_context)
            for name, genes in splits.items()
        }
        _report(genome, windows)
        if not any(gene.introns for gene in splits["train"]):
            raise UsageError(
                "No gene with an intron is left for training. Hold out less, with dataset.test, "
                "dataset.validation or dataset.validation_fraction."
            )
        digests = "".join(genome.digest(genes) for genes in splits.values())
        return Data(
            train=Thinned.of(windows["train"], self.background),
            val=windows[self.evaluate] or None,
            fingerprint=hashlib.sha256(digests.encode()).hexdigest()[:16],
            facts={"window": self.window, "max_context": self.max_context},
            further={"test": lambda: windows["test"]} if self.test else {},
            val_is_test=self.evaluate == "test",
        )

    def _split(self, genome: Prepared) -> dict[str, list[Gene]]:
        rest, test = by_region(loci(genome.genes), self.test, genome.records, "dataset.test")
        if self.validation:
            train, held = by_region(rest, self.validation, genome.records, "dataset.validation")
        else:
            train, held = self.by_chance(rest)
        return {
            "train": [gene for locus in train for gene in locus],
            "validation": [gene for locus in held for gene in locus],
            # A paralog may resemble a training gene, which would inflate the test scores.
            "test": [gene for locus in test for gene in locus if not gene.paralog],
        }


@dataclass(frozen=True, kw_only=True)
class Genome(AnnotatedGenome):
    fasta: DataPath
    """Names the genome's FASTA file, which may be compressed with gzip or bgzip."""
    annotation: DataPath
    """Names a GTF, a GFF3 or a SpliceAI table, which may be compressed with gzip or bgzip."""

    def files(self) -> tuple[Path, Path]:
        return Path(self.fasta), Path(self.annotation)

    def check(self) -> None:
        for key, path in zip(("fasta", "annotation"), self.files(), strict=True):
            if not path.is_file():
                raise UsageError(f"dataset.{key}={path} is not a file.")


@dataclass(frozen=True, kw_only=True)
class FruitFly(AnnotatedGenome):
    """Provides 5 Mb of chromosome arm 2R. `fly/README.md` has the credit and the licence."""

    def files(self) -> tuple[Path, Path]:
        return FLY / "chr2R.2M-7M.fa.gz", FLY / "scipio.gff.gz"


def _report(genome: Prepared, windows: dict[str, GeneWindows]) -> None:
    def counted(genes: list[Gene]) -> str:
        return f"{len(genes):,} genes, {sum(len(gene.introns) for gene in genes):,} introns"

    terminal.say(f"{counted(genome.genes)}, {genome.canonical:.2%} GT..AG")
    for name, source in windows.items():
        if source:
            terminal.say(f"  {name}: {counted(list(source.genes))}, {len(source):,} windows")
    for note in genome.left_out:
        terminal.warn(note)
