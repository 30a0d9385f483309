"""Unpacks FASTA to one byte per base on disk, so that any stretch can be read directly.

The usual libraries hold a whole chromosome in memory, or need an index beside the file and can read
gzip only if it is bgzip.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import UsageError
from twinstep_zoo.splice.data.text import open_text

LETTERS = "NACGT"
"""Lists the bases in the order of their codes."""
_COMPLEMENTS = np.array([0, 4, 3, 2, 1], np.uint8)
_KNOWN = dict.fromkeys("NRYSWKMBDHVX", 0) | {"A": 1, "C": 2, "G": 3, "T": 4, "U": 4}
_INVALID = 255
_CODES = bytes(_KNOWN.get(chr(byte).upper(), _INVALID) for byte in range(256))
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Bases:
    """Reads a stretch of an unpacked file, on either strand."""

    file: Path
    offset: int
    length: int
    reverse: bool = False

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the codes from `start` to `stop`, counted from the stretch's own 5′ end.

        Positions outside the stretch read as N.
        """
        if self.reverse:
            start, stop = self.length - stop, self.length - start
        codes = np.zeros(stop - start, np.uint8)
        first, last = max(start, 0), min(stop, self.length)
        if first < last:
            with self.file.open("rb", buffering=0) as file:  # `np.fromfile` is slow to start.
                found = os.pread(file.fileno(), last - first, self.offset + first)
            codes[first - start : last - start] = np.frombuffer(found, np.uint8)
        return reverse_complement(codes) if self.reverse else codes


def encoded(letters: str) -> bytes:
    return letters.encode("ascii", "replace").translate(_CODES)


def reverse_complement(codes: np.ndarray) -> np.ndarray:
    return _COMPLEMENTS[codes[::-1]]


@dataclass(frozen=True)
class Record:
    """Holds one sequence's place in the unpacked file, and the SHA-256 of its codes."""

    offset: int
    length: int
    digest: str


def unpack(fasta: Path, target: Path, encoding: str | None = None) -> dict[str, Record]:
    """Writes the codes of all sequences to `target`, and returns each one's record by name."""
    records = {}
    with target.open("wb") as file:
        for name, blocks in itertools.groupby(_blocks(fasta, encoding), key=lambda each: each[0]):
            offset, digest = file.tell(), hashlib.sha256()
            for _, text in blocks:
                letters = "".join(text.split())
                codes = encoded(letters)
                if (bad := codes.find(_INVALID)) >= 0:
                    raise UsageError(
                        f"{fasta}: base {file.tell() - offset + bad + 1:,} of {name} is "
                        f"{letters[bad]!r}, which is not a nucleotide. Use unaligned DNA or RNA."
                    )
                file.write(codes)
                digest.update(codes)
            records[name] = Record(offset, file.tell() - offset, digest.hexdigest())
    if not any(record.length for record in records.values()):
        raise UsageError(f"{fasta} holds no sequence.")
    return records


def _blocks(fasta: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields (sequence name, text) in pieces of bounded size, even if a chromosome is one line."""
    name, seen, size = "", set(), 0
    lines: list[str] = []
    with open_text(fasta, encoding) as file:
        line = file.readline(_BLOCK)
        if line.startswith("##gff-version"):
            line = next((each for each in file if each.startswith(">")), "")
        while line:
            line = line.lstrip("\ufeff").lstrip()
            if line.startswith((">", ";", "#")) and not line.endswith("\n"):
                line += file.readline()
            if line.startswith(">"):
                if name:
                    yield name, "".join(lines)
                name, lines, size = re.split(r"\s", line[1:].strip())[0], [], 0
                if not name or name in seen:
                    fault = f"two sequences named {name}" if name else "a sequence without a name"
                    raise UsageError(f"{fasta} has {fault}. Give each its own name after '>'.")
                seen.add(name)
            elif line and not line.startswith((";", "#")):
                if not name:
                    raise UsageError(
                        f"{fasta} is not FASTA: it starts with {line[:30]!r}, not with '>NAME'."
                    )
                lines.append(line)
                if (size := size + len(line)) >= _BLOCK:
                    yield name, "".join(lines)
                    lines, size = [], 0
            line = file.readline(_BLOCK)
    if name:
        yield name, "".join(lines)
