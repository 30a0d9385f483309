"""Scores the sequences of FASTA files, and writes the predicted sites as BED or bedGraph."""

import heapq
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from twinstep import Predictor, UsageError, terminal
from twinstep_zoo.splice.data.fasta import Bases, unpack
from twinstep_zoo.splice.data.genes import SITES, window
from twinstep_zoo.splice.data.text import STREAM
from twinstep_zoo.splice.outputs import named, writing

_STRANDS = {"both": "+-", "forward": "+", "reverse": "-"}
_BASES_PER_CALL = 1 << 16


class Site(NamedTuple):
    position: int
    """Counts from 0 along the forward strand."""
    strand: str
    kind: str
    probability: float
    sequence: str


@dataclass(frozen=True)
class Scan:
    predictor: Predictor
    context: int
    threshold: float
    strand: str
    site: str

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in SITES if self.site in (kind, "both")]

    def run(self, inputs: Sequence[str], output: Path) -> None:
        writers = {".bed": self._bed, ".bedgraph": self._bedgraph, ".bg": self._bedgraph}
        write = self._bed if output == STREAM else writers.get(output.suffix.lower())
        if not write or output.is_dir():
            raise UsageError(
                f"-o {output} should name a file that ends in .bed or .bedGraph, or for variants "
                "in .vcf or .vcf.gz."
            )
        with tempfile.TemporaryDirectory(prefix="twinstep-") as scratch:
            sites = self._sites(_unpacked(inputs, Path(scratch)))
            if not self.predictor.writes:
                for _ in sites:  # every rank takes part in every call
                    pass
                return
            with writing(output) as file:
                count = write(sites, file)
        terminal.say(
            f"{count:,} sites with a probability of at least model.threshold={self.threshold:g}: "
            f"{named(output)}"
        )

    def _sites(self, sequences: dict[str, Bases]) -> Iterator[Site]:
        for name, bases in sequences.items():
            strands = (replace(bases, reverse=each == "-") for each in _STRANDS[self.strand])
            yield from heapq.merge(*(self._along(name, each) for each in strands))

    def _along(self, name: str, bases: Bases) -> Iterator[Site]:
        """Yields one strand's sites.

        Windows are cut from the strand's 5′ end, but are visited in the forward strand's order.
        """
        length, step = self.predictor.facts["window"], -1 if bases.reverse else 1
        numbers, rows = range(-(-bases.length // length)), max(1, _BASES_PER_CALL // length)
        for first in numbers[::rows][::step]:
            windows = [window(bases, n, length, self.context) for n in numbers[first:][:rows]]
            found = self.predictor.call("classify", {"sequence": np.stack(windows)})
            scores = found["probabilities"].reshape(-1, 3)[: bases.length - first * length]
            scores = scores[::step, [SITES[kind] for kind in self.kinds]]
            start = bases.length - first * length - len(scores) if bases.reverse else first * length
            for row, column in np.argwhere(scores >= self.threshold).tolist():
                strand, kind = "-" if bases.reverse else "+", self.kinds[column]
                yield Site(start + row, strand, kind, float(scores[row, column]), name)

    def _bed(self, sites: Iterable[Site], file: TextIO) -> int:
        count = 0
        for count, site in enumerate(sites, 1):  # noqa: B007
            score = round(1000 * site.probability)
            file.write(f"{_place(site)}\t{site.kind}\t{score}\t{site.strand}\n")
        return count

    def _bedgraph(self, sites: Iterable[Site], file: TextIO) -> int:
        """Writes a track for each kind and strand, since a track holds only one value per base."""
        count, keys = 0, itertools.product(self.kinds, _STRANDS[self.strand])
        tracks = {key: tempfile.TemporaryFile("w+", encoding="utf-8") for key in keys}  # noqa: SIM115
        for count, site in enumerate(sites, 1):  # noqa: B007
            tracks[site.kind, site.strand].write(f"{_place(site)}\t{site.probability:.6g}\n")
        for (kind, strand), track in tracks.items():
            file.write(f'track type=bedGraph name="{kind} {strand}" viewLimits=0:1 autoScale=off\n')
            with track:
                track.seek(0)
                shutil.copyfileobj(track, file)
        return count


def _place(site: Site) -> str:
    return f"{site.sequence}\t{site.position}\t{site.position + 1}"


def _unpacked(inputs: Sequence[str], scratch: Path) -> dict[str, Bases]:
    """Unpacks all inputs before any is scored, so that a bad one is refused at once."""
    sequences: dict[str, Bases] = {}
    for number, path in enumerate(inputs):
        file = scratch / str(number)
        for name, record in unpack(Path(path), file).items():
            if name in sequences:
                raise UsageError(f"{path}: an earlier input also has a sequence named {name}.")
            if not record.length:
                terminal.warn(f"Left out the sequence {name} of {path}, which has no bases.")
            sequences[name] = Bases(file, record.offset, record.length)
    return sequences
