"""Reads CSV and TSV files as programs and spreadsheets save them."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from twinstep import UsageError, terminal
from twinstep.files import encoding_of
from twinstep_zoo.table.sheet import TEXT, Origin, Sheet, check_size, column_names, simplified
from twinstep_zoo.table.values import flags, trimmed

_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 30
_BLOCK_BYTES = 2**26


class _Header(NamedTuple):
    delimiter: str
    cells: list[str]
    lines: int
    """Counts the file's lines up to the header's end."""


def read_delimited(path: Path, wanted: Sequence[str], encoding: str | None) -> Sheet:
    """Reads a file whose header is the first line that has the most of the `wanted` names."""
    text = _decoded(path, encoding)
    header = _header(path, text, wanted)
    check_size(path, columns=len(header.cells))
    body = "".join(text.split("\n", header.lines)[header.lines :])
    del text
    columns = _columns(path, body, header)
    spans = 1 + sum(pc.count_substring(cells, "\n").to_numpy() for cells in columns)
    lines = header.lines + 1 + np.cumsum(spans) - spans
    # pyarrow takes a quote for text if a space comes before it.
    columns = [trimmed(pc.replace_substring_regex(c, r'^ +"([^"]*)" *$', r"\1")) for c in columns]
    empty, repeated = np.ones((2, len(lines)), bool)
    for name, cells in zip(header.cells, columns, strict=True):
        empty &= flags(pc.equal(cells, ""))
        repeated &= flags(pc.equal(cells, name))
    for reason, rows in {"are empty": empty, "repeat the header": repeated}.items():
        if rows.any():
            terminal.say(f"{path}: skipped {rows.sum():,} row(s) that {reason}.")
    names = column_names(path, header.cells)
    kept = {
        name: cells
        for name, given, cells in zip(names, header.cells, columns, strict=True)
        if given or flags(pc.not_equal(cells, "")).any()
    }
    origin = Origin(str(path), "line", header.delimiter)
    sheet = Sheet(str(path), kept, [origin], np.stack([0 * lines, lines], 1))
    return sheet.take(np.flatnonzero(~(empty | repeated)))


def _decoded(path: Path, given: str | None) -> str:
    content = path.read_bytes()
    encoding = given or encoding_of(io.BytesIO(content))
    way_out = "save it as UTF-8, or train with dataset.encoding=…"
    try:
        text = content.decode(encoding)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UsageError(
            f"{path}, line {line}, is not {encoding.removesuffix('-sig')} text. If the file is a "
            f"table, {way_out}"
        ) from None
    if not given and encoding != "utf-8-sig":
        terminal.warn(
            f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, {way_out}"
        )
    # Files that were joined have byte-order marks inside, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _header(path: Path, text: str, wanted: Sequence[str]) -> _Header:
    head = [f"{line}\n" for line in text[: 2**22].split("\n")[: _LINES_ABOVE_HEADER + 1]]
    tries = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # A cell that is too long for it is in no header.
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    tries.append(_Header(delimiter, cells, reader.line_num))
    if not tries:
        raise UsageError(f"{path} is empty. A table needs a header and rows.")
    names = set(map(simplified, wanted))
    shapes = Counter((each.delimiter, len(each.cells)) for each in tries)

    def likeness(header: _Header) -> tuple[int, int, int]:
        filled = [place for place, cell in enumerate(header.cells) if cell]
        if found := len(names.intersection(map(simplified, header.cells))):
            return found, filled[-1], -header.lines
        # This only chooses the names to offer: those of the first row that is shaped like most.
        return 0, shapes[header.delimiter, len(header.cells)] * (len(filled) > 1), -header.lines

    return max(tries, key=likeness)


def _is_quoted(path: Path, body: str, header: _Header) -> bool:
    """Says whether quotes enclose cells. pyarrow would let an open one swallow the next rows."""
    mark = re.escape(header.delimiter)
    cell = rf'"(?:[^"]++|"")*+"(?= *(?:[{mark}\n]|\Z))'
    sound = re.match(rf'(?:[^"]++|(?<=[^{mark}\n ])"|{cell}|(?<= )")*+', body)
    if not sound or sound.end() == len(body):
        return True
    if header.delimiter == "\t":  # Many programs write tabs without quoting anything.
        return False
    line = header.lines + 1 + body.count("\n", 0, sound.end())
    raise UsageError(
        f'{path}, line {line}, has a "quote" that does not end with its cell. Close it, and double '
        "any quote inside a quoted text."
    )


def _columns(path: Path, body: str, header: _Header) -> list[pa.Array]:
    """Returns the cells of every row, empty rows too, so that lines can be counted."""
    names, uneven = [str(place) for place in range(len(header.cells))], {}
    if not body:
        return [pa.array([], TEXT) for _ in names]

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text
        return "skip"

    quoted = _is_quoted(path, body, header)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body.encode()),
        # Only a single thread numbers the uneven rows.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
    )
    check_size(path, rows=len(table) + len(uneven), columns=len(names))
    if uneven:
        rows = _evened(path, body, list(uneven.values()), header, quoted)
        more = pa.table([pa.array(cells, TEXT) for cells in zip(*rows, strict=True)], names)
        even = np.delete(np.arange(len(table) + len(rows)), list(uneven))
        table = pa.concat_tables([table, more]).take(np.argsort(np.append(even, list(uneven))))
    return [column.combine_chunks() for column in table.columns]


def _evened(
    path: Path, body: str, texts: Sequence[str], header: _Header, quoted: bool
) -> list[list[str]]:
    """Gives rows the header's width, as some programs drop or add empty cells at a row's end."""

    def line_of(text: str) -> int:
        return header.lines + 1 + body.count("\n", 0, f"\n{body}\n".find(f"\n{text}\n"))

    width, rows, short = len(header.cells), [], []
    named = max(place for place, name in enumerate(header.cells, 1) if name)
    quote = '"' if quoted else None
    for text in texts:
        reader = csv.reader(
            [text], delimiter=header.delimiter, quotechar=quote, skipinitialspace=True
        )
        cells = next(reader)
        if "".join(cells[width:]).strip():
            raise UsageError(
                f"{path}, line {line_of(text)}, has {len(cells)} cells under a header of {width}. "
                f'Put a text or a number that holds {header.delimiter!r} in "quotes".'
            )
        if len(cells) < named and "".join(cells).strip():
            short.append(text)
        rows.append((cells + [""] * width)[:width])
    if short:
        terminal.warn(
            f"{path} has {len(short):,} row(s) with fewer cells than its header, the first on line "
            f"{line_of(short[0])}. The last cells count as missing."
        )
    return rows
