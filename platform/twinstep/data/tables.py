"""Reads columns from CSV, TSV and JSON files, as programs and spreadsheets save them."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from twinstep import terminal
from twinstep.data.released import in_format_1
from twinstep.errors import UsageError, listing

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_UTF8 = "utf-8-sig"
_BYTES_EXAMINED = 32 * 2**20
_IN_FORMAT_1 = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
"""Lists the only encodings that a run of format 1 can have been reading."""
_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 30
MAX_JSON_BYTES = 2**30

Row = tuple[int, list[Any]]
"""Holds the number of a row's first line in the file, and the row's values."""


@dataclass(frozen=True)
class Column:
    """Describes a column for `read_table` to find, by the names that it may have."""

    key: str
    """Names the setting that chooses the column, for error messages. It may be empty."""
    names: Sequence[str]
    """Lists the accepted names, best first. Case, spaces and punctuation make no difference."""
    needed: bool = True
    """Requires the column. If false, JSON Lines may lack it, and its values are then None."""

    def find(self, header: Sequence[str]) -> int | None:
        """Returns the column's position in `header`, or None if it is not there."""
        cleaned = [_simplified(name) for name in header]
        return next((cleaned.index(n) for n in map(_simplified, self.names) if n in cleaned), None)

    def absent(self, where: object, header: Sequence[str]) -> UsageError:
        """Returns the error to raise when the table `where`, with this header, lacks the column."""
        return UsageError(
            f"{where} has no column {' or '.join(self.names[:3])}, only: "
            f"{listing(name[:40] for name in header if name) or 'none'}."
            + (f" Name it with {self.key}=…" if self.key else "")
        )


def column(key: str, given: str | None, usual: Sequence[str]) -> Column:
    return Column(key, [given] if given else usual)


def encoding_of(file: IO[bytes]) -> str:
    """Returns Python's name for the encoding of a binary file, as chardet detects it.

    It reads up to 32 MiB from the current position on. ASCII, UTF-8 and content that is not text
    all give `utf-8-sig`. Any other encoding without a byte-order mark is a guess, which a few
    accents may not settle, so tell the user of it.
    """
    import chardet

    found = chardet.detect(
        file.read(_BYTES_EXAMINED + 1),
        max_bytes=_BYTES_EXAMINED,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        include_encodings=_IN_FORMAT_1 if in_format_1() else None,
        compat_names=False,
    )["encoding"]
    return _UTF8 if found in (None, "ascii", "utf-8") else str(found)


def read_table(
    path: Path,
    columns: Sequence[Column],
    encoding: str | None = None,
    records_in: Callable[[Any], Iterable[Any] | None] = lambda document: None,
) -> Iterator[Row]:
    """Yields each row of a CSV, TSV, JSON or JSON Lines file, as its line number and its values.

    The values are those of `columns`, in that order: strings from CSV and TSV, and any JSON
    value from JSON. The delimiter, the header's line and, unless it is given, the encoding
    are detected. Empty rows are left out. A table that cannot be read raises `UsageError`.

    A JSON file may be one list of records, whose numbers then stand for lines. `records_in`
    takes a document of another shape, and returns its records or None.
    """
    try:
        with path.open("rb") as raw:
            if raw.peek(4).startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
                raise UsageError(f"{path} is not text. Save it as CSV, TSV or JSON Lines.")
            if not encoding and (encoding := encoding_of(raw)) != _UTF8:
                terminal.warn(
                    f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, save it "
                    "as UTF-8, or add dataset.encoding=…"
                )
        with path.open(encoding=encoding) as file:
            if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
                yield from _json_rows(path, _json_records(path, file, records_in), columns)
            else:
                yield from _delimited_rows(path, file, columns)
    except UnicodeError:
        raise UsageError(
            f"{path} is in no known encoding: it is not {encoding}. Save it as UTF-8, or name its "
            "encoding with dataset.encoding=…"
        ) from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _json_records(
    path: Path, file: IO[str], records_in: Callable[[Any], Iterable[Any] | None]
) -> Iterable[tuple[int, Any]]:
    """Reads one JSON document or JSON Lines, since people save either under both suffixes."""
    lines = (text for text in file if text.strip("\ufeff \t\n"))
    first, second = next(lines, "").lstrip("\ufeff").strip(), next(lines, "").lstrip()
    file.seek(0)
    if path.suffix.lower() == ".json":
        is_lines = first.startswith("{") and first.endswith("}") and second.startswith("{")
    else:
        is_lines = not first.startswith("[")
    if is_lines or not first:
        return _json_lines(path, file)
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise UsageError(
            f"{path} has {size:,} bytes, above the {MAX_JSON_BYTES:,} that are loaded whole. "
            "Save it as JSON Lines."
        )
    try:
        document = json.loads(file.read().lstrip("\ufeff"))
    except UnicodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a whole JSON document ({error}).") from None
    if (records := records_in(document)) is None:
        records = document if isinstance(document, list) else [document]
    return enumerate(records, 1)


def _json_lines(path: Path, file: IO[str]) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(file, 1):
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, Mapping):
            raise UsageError(f"{path}, line {line}, is not one whole JSON object: {text[:60]}")
        yield line, record


def _json_rows(
    path: Path, records: Iterable[tuple[int, Any]], columns: Sequence[Column]
) -> Iterator[Row]:
    places: dict[tuple[str, ...], list[int | None]] = {}
    for line, record in records:
        if not isinstance(record, Mapping):
            raise UsageError(f"{path}, entry {line}, is not a JSON object: {str(record)[:60]}")
        if (header := tuple(record)) not in places:
            found = [column.find(header) for column in columns]
            absent = [c for c, at in zip(columns, found, strict=True) if at is None and c.needed]
            if absent and not places:
                raise absent[0].absent(f"{path}, line {line},", header)
            places[header] = found
        yield line, [None if at is None else record[header[at]] for at in places[header]]


def _delimited_rows(path: Path, file: IO[str], columns: Sequence[Column]) -> Iterator[Row]:
    delimiter, header_line, header = _header(path, file, columns)
    places = [column.find(header) or 0 for column in columns]
    width = max(at for at, name in enumerate(header, 1) if name)
    # Many programs write tabs without quoting anything, so a quote there may be just a quote.
    quoted = delimiter != "\t" or _is_quoted(path, file, header_line)
    for line, cells in _cells(path, file, delimiter, header_line, quoted):
        if not any(cells) or cells[:width] == header[:width]:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}, has {len(cells)} cells under a header of {len(header)}. "
                f'Put a text that holds {delimiter!r} in "quotes".'
            )
        yield line, [cells[at] if at < len(cells) else "" for at in places]


def _header(path: Path, file: IO[str], columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """Finds the first line that names all columns, and returns its delimiter, number and cells."""
    tries = [
        (delimiter, line, [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter))])
        for line, text in enumerate((file.readline(2**16) for _ in range(_ROWS_ABOVE_HEADER)), 1)
        for delimiter in _DELIMITERS
    ]

    def likeness(header: list[str]) -> tuple[int, int]:
        found = sum(column.find(header) is not None for column in columns)
        return found, 0 if found == len(columns) else min(2, sum(map(bool, header)))

    delimiter, line, header = max(tries, key=lambda each: likeness(each[2]))
    for column in columns:
        if column.find(header) is None:
            raise column.absent(path, header)
    return delimiter, line, header


def _cells(path: Path, file: IO[str], delimiter: str, skip: int, quoted: bool) -> Iterator[Row]:
    file.seek(0)
    reader = csv.reader(
        itertools.islice(file, skip, None),
        delimiter=delimiter,
        quotechar='"' if quoted else None,
        skipinitialspace=True,
        strict=True,
    )
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}, cannot be read ({error}). Close each "quote", and double one '
            "inside a quoted text."
        ) from None


def _is_quoted(path: Path, file: IO[str], skip: int) -> bool:
    """Says whether a TSV file parses with quoting on, without joining rows into one cell."""
    try:
        cells = (cell for _, row in _cells(path, file, "\t", skip, quoted=True) for cell in row)
        return not any("\t" in cell.partition("\n")[2] for cell in cells)
    except UsageError:
        return False
