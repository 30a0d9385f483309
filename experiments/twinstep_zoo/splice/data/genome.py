"""Defines `dataset=genome`, and the built-in stretch of the fruit fly's genome."""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from twinstep import Data, UsageError, terminal
from twinstep.datasets import check_encoding, in_format_1
from twinstep.errors import listing
from twinstep.settings import OPERATIONAL, Count, DataPath, Folder, Fraction, Positive, SettingError
from twinstep_zoo.splice.data.genes import Gene
from twinstep_zoo.splice.data.prepared import Prepared, prepared
from twinstep_zoo.splice.data.splits import ThreeWay, by_region, copies_of, loci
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
    encoding: str | None = None
    """Names the files' encoding, such as `cp1252`. By default it is detected for each."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for prepared data. The default is `$XDG_CACHE_HOME/twinstep`."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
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
        genome = prepared(*self.files(), self.min_canonical, self.cache, self.encoding)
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
        if (self.test, self.validation)[self.evaluate != "test"] and not splits[self.evaluate]:
            raise UsageError(f"No gene is left in dataset.{self.evaluate}. Name other sequences.")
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
        splits = {
            name: [gene for locus in groups for gene in locus]
            for name, groups in {"train": train, "validation": held, "test": test}.items()
        }
        # A paralog may resemble a training gene, which would inflate the test scores.
        if paralogs := [gene.name for gene in splits["test"] if gene.paralog]:
            terminal.warn(
                f"Left out {len(paralogs):,} paralogs of the test: {listing(paralogs, 4)}."
            )
            splits["test"] = [gene for gene in splits["test"] if not gene.paralog]
        for name in ("validation", "test"):
            copies = copies_of(splits["train"], splits[name], genome.file, genome.records)
            names = listing((gene.name for gene in splits[name] if gene in copies), 4)
            what = f"{len(copies):,} {name} genes that are copies of training genes: {names}."
            if copies and (name == "test" or self.validation):  # The user chose these sequences.
                terminal.warn(f"Scores may be too good, as dataset.{name} has {what}")
            elif copies and in_format_1():
                terminal.warn(f"This run keeps the split that it began with, and so its {what}")
            elif copies:
                terminal.warn(f"Left out {what}")
                splits[name] = [gene for gene in splits[name] if gene not in copies]
        return splits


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
            where = listing(dict.fromkeys(gene.sequence for gene in source.genes), 4)
            size = f"{counted(list(source.genes))}, {len(source):,} windows"
            terminal.say(f"  {name}: {size}, on {where}")
    if bare := sum(not gene.introns for gene in genome.genes):
        terminal.say(f"  {bare:,} of the genes have no intron, and so no labels.")
    annotated = {gene.sequence for gene in genome.genes}
    if unused := [name for name in genome.records if name not in annotated]:
        terminal.say(f"  {len(unused):,} sequences have no gene: {listing(unused, 4)}.")
    for note in genome.left_out:
        terminal.warn(note)
