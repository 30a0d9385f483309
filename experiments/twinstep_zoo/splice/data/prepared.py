"""Checks a genome and its annotation against each other, and caches them for random access."""

import contextlib
import functools
import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from twinstep import UsageError
from twinstep.caching import IndexBuilder, IndexContents, cache_folder, indexed
from twinstep.datasets import in_format_1
from twinstep.files import sync
from twinstep_zoo.splice.data.annotation import read_genes
from twinstep_zoo.splice.data.fasta import Record, unpack
from twinstep_zoo.splice.data.fit import canonical_share, placed
from twinstep_zoo.splice.data.genes import Gene

_VERSION = 4
"""Raise this when the same files would be prepared differently."""


@dataclass(frozen=True)
class Prepared:
    file: Path
    records: dict[str, Record]
    genes: list[Gene]
    """Lists the genes in the genome's order."""
    canonical: float
    left_out: list[str]

    def digest(self, genes: list[Gene]) -> str:
        """Returns a hash of the genes' sequences, strands and coordinates, but not their names."""
        digest = hashlib.sha256()
        for gene in genes:
            bases = self.records[gene.sequence].digest
            digest.update(repr((bases, gene.strand, gene.start, gene.end, gene.introns)).encode())
        return digest.hexdigest()


def prepared(
    fasta: Path,
    annotation: Path,
    min_canonical: float,
    cache: str | None,
    encoding: str | None = None,
) -> Prepared:
    store = cache_folder(cache) / "genomes"
    settings = fasta, annotation, encoding, min_canonical, store
    build = functools.partial(_build, *settings)
    notes = indexed(cache, annotation, build, *settings, in_format_1(), _VERSION).notes
    records = {name: Record(*fields) for name, fields in notes["records"].items()}
    genes = [
        Gene(name, sequence, strand, start, end, tuple(map(tuple, introns)), paralog)
        for name, sequence, strand, start, end, introns, paralog in notes["genes"]
    ]
    return Prepared(store / notes["file"], records, genes, notes["canonical"], notes["left_out"])


def _build(
    fasta: Path,
    annotation: Path,
    encoding: str | None,
    least: float,
    store: Path,
    builder: IndexBuilder,
) -> IndexContents:
    builder.watch(fasta)
    builder.watch(annotation)
    genes, unread = read_genes(annotation, encoding, in_format_1())
    builder.meter.tick()
    with unpacked(fasta, store, encoding) as (partial, records):
        builder.meter.tick()
        try:
            genes, unplaced = placed(genes, records)
            share = canonical_share(genes, partial, records, least)
        except UsageError as error:
            reasons = " ".join([str(error), *unread])
            raise UsageError(f"{annotation} cannot be used with {fasta}. {reasons}") from None
        builder.watch(file := stored(partial, records))
    genes.sort(key=lambda g: (records[g.sequence].offset, g.start, g.end, g.strand, g.introns))
    return {}, {
        "file": file.name,
        "records": {name: astuple(record) for name, record in records.items()},
        "genes": [astuple(gene) for gene in genes],
        "canonical": share,
        "left_out": unread + unplaced,
    }


@contextlib.contextmanager
def unpacked(
    fasta: Path, store: Path, encoding: str | None = None
) -> Iterator[tuple[Path, dict[str, Record]]]:
    """Gives the unpacked file and its records. The file is removed again, unless it is `stored`."""
    store.mkdir(exist_ok=True)
    partial = store / f".{secrets.token_hex(4)}"
    try:
        yield partial, unpack(fasta, partial, encoding)
    finally:
        partial.unlink(missing_ok=True)


def stored(partial: Path, records: dict[str, Record]) -> Path:
    """Stores the unpacked genome under its hash, so that all its annotations share one copy."""
    content = "".join(record.digest for record in records.values())
    file = partial.with_name(hashlib.sha256(content.encode()).hexdigest()[:16])
    if not file.exists() or file.stat().st_size != partial.stat().st_size:
        sync(partial)
        partial.replace(file)
    return file
