"""Reads VCF and BCF in chunks, and adds a field to their lines.

htslib parses every record, but the lines are copied as text. Written by htslib, numbers would be
rounded to six digits, and values that do not fit their declared type would be lost.
"""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from twinstep import UsageError
from twinstep.errors import import_extra
from twinstep_zoo.splice.data.text import STREAM, is_bcf, open_text, source_name

Lines = Iterator[tuple[int, str]]
"""Yields lines with their numbers, and without their endings."""

_COLUMNS = ("#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO")
_INFO = _COLUMNS.index("INFO")
_CHUNK_LINES, _CHUNK_CHARACTERS = 4096, 1 << 24
_FORMS = {
    "POS": (r"\d+", "a whole number"),
    "REF": (r"[A-Za-z]+|[-.]", "one or more bases"),  # A placeholder only differs from the genome.
    "ALT": (r"[^,\s]+(,[^,\s]+)*", "alleles with commas between them, or a dot"),
    "QUAL": (r"\.|[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity|nan))", "a number"),
}
"""Gives the columns that htslib would misread in silence, or refuse without saying why."""
_CELLS = [_FORMS[name][0] if name in _FORMS else r"[^\t]+" for name in _COLUMNS]
_WELL_FORMED = re.compile("\t".join(f"(?:{cell})" for cell in _CELLS), re.ASCII)


class Variant(NamedTuple):
    number: int
    """Counts the file's lines from 1, or in a BCF its records."""
    line: str
    contig: str
    position: int
    ref: str
    alts: tuple[str, ...]


@dataclass(frozen=True)
class Vcf:
    name: str
    unit: str
    """Says what `Variant.number` counts."""
    header: list[str]
    lines: Lines
    scratch: Path

    def place(self, number: int, contig: str, position: object) -> str:
        return f"{self.name}, {self.unit} {number}, {contig[:40]}:{str(position)[:20]}"

    def contig_lengths(self) -> dict[str, int]:
        """Returns the lengths that the header declares."""
        with self._parsed([]) as file:
            return {name: each.length for name, each in file.header.contigs.items() if each.length}

    def chunks(self) -> Iterator[list[Variant]]:
        """Yields all records in order. The first malformed one raises `UsageError`."""
        while chunk := list(_limited(self.lines)):
            with self._parsed(line for _, line in chunk) as records:
                yield [self._variant(number, line, records) for number, line in chunk]

    @contextlib.contextmanager
    def _parsed(self, lines: Iterable[str]) -> Iterator[Any]:
        """Opens the header and `lines` with htslib, which reads only files."""
        with self.scratch.open("w", encoding="utf-8", newline="") as file:
            file.writelines(f"{line}\n" for line in itertools.chain(self.header, lines))
        try:
            records = _pysam().VariantFile(str(self.scratch))
        except (OSError, ValueError):
            raise UsageError(
                f"{self.name} has an invalid header. Check that tabs separate the columns of the "
                "#CHROM line, and that FORMAT is followed by samples, each named once."
            ) from None
        with records:
            yield records

    def _variant(self, number: int, line: str, records: Iterator[Any]) -> Variant:
        if line.count("\t") == self.header[-1].count("\t") and _WELL_FORMED.match(line):
            with contextlib.suppress(OSError, ValueError, StopIteration):
                found = next(records)
                return Variant(number, line, found.contig, found.pos, found.ref, found.alts or ())
        contig, position, *_ = *line.split(), ""
        raise UsageError(
            f"{self.place(number, contig, position)}: {self._fault(line)} Mend or remove the line."
        )

    def _fault(self, line: str) -> str:
        cells, expected = line.split("\t"), self.header[-1].count("\t") + 1
        if line.startswith("#"):
            return "a header line follows the #CHROM line, as when files are joined with `cat`."
        if len(cells) != expected:
            return f"there are {len(cells)} tab-separated columns, but the header has {expected}."
        for name, cell in zip(_COLUMNS, cells, strict=False):
            form, meaning = _FORMS.get(name, (".+", "a value or a dot"))
            if not re.fullmatch(form, cell, re.ASCII):
                return f"{name.lstrip('#')} should be {meaning}, not {cell[:30]!r}."
        return "a sample does not fit FORMAT and the header's types, or POS is too large."


@contextlib.contextmanager
def open_vcf(path: Path) -> Iterator[Vcf]:
    name, binary = source_name(path), path != STREAM and is_bcf(path)
    with (
        tempfile.TemporaryDirectory(prefix="twinstep-") as scratch,
        contextlib.closing(_bcf_lines(path) if binary else _text_lines(path)) as lines,
    ):
        header = _header(name, lines)
        yield Vcf(name, "record" if binary else "line", header, lines, Path(scratch, "chunk.vcf"))


def with_declaration(header: list[str], key: str, declaration: str) -> list[str]:
    """Returns the header with one declaration of the INFO field `key`, just above `#CHROM`."""
    *others, columns = (line for line in header if not line.startswith(f"##INFO=<ID={key},"))
    return [*others, declaration, columns]


def with_info(line: str, key: str, value: str) -> tuple[str, bool]:
    """Returns the line with an INFO field set, or if empty removed, and whether it had one."""
    if not value and key not in line:
        return line, False
    cells = line.split("\t", _INFO + 1)
    given = [each for each in cells[_INFO].split(";") if each not in (".", "")]
    kept = [each for each in given if each.partition("=")[0] != key]
    cells[_INFO] = ";".join(kept + [f"{key}={value}"] * bool(value)) or "."
    return "\t".join(cells), kept != given


def _pysam() -> Any:
    pysam = import_extra("pysam", "genome")
    # htslib would repeat its warnings for every chunk, with no line numbers.
    pysam.set_verbosity(0)
    return pysam


def _text_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff ").rstrip():
                yield number, line


def _bcf_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    number = 0
    try:
        with _pysam().VariantFile(str(path)) as file:
            yield from ((0, line) for line in str(file.header).splitlines())
            for number, record in enumerate(file, 1):
                yield number, str(record).rstrip()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged or cut short after record {number} ({error}). Fetch it again."
        ) from None


def _header(name: str, lines: Lines) -> list[str]:
    header: list[str] = []
    for number, line in lines:
        if not header and not line.startswith("##fileformat=VCF"):
            raise UsageError(
                f"{name} is not a VCF: it starts with {line[:30]!r}, not with ##fileformat=VCFv4.2."
            )
        header.append(line)
        if tuple(line.split("\t")[: len(_COLUMNS)]) == _COLUMNS:
            return header
        if not line.startswith("##"):
            raise UsageError(
                f"{name}, line {number}: the header should end with {' '.join(_COLUMNS)}, "
                f"separated by tabs, not with {line[:40]!r}."
            )
    raise UsageError(f"{name} {'ends before its #CHROM line' if header else 'is empty'}.")


def _limited(lines: Lines) -> Lines:
    """Takes one chunk of lines, which is shorter if there are many samples."""
    size = 0
    for number, line in itertools.islice(lines, _CHUNK_LINES):
        yield number, line
        if (size := size + len(line)) >= _CHUNK_CHARACTERS:
            return
