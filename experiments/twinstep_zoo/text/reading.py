"""Streams the text of a plain file, and the records of a JSON or Parquet file."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from twinstep import UsageError
from twinstep.errors import import_extra
from twinstep.files import encoding_of
from twinstep_zoo.text.files import TextFile

Record = tuple[str, dict[str, Any]]
"""Holds a record's place in its file, such as `line 3`, and its fields."""

_BLOCK = 2**16
_PARQUET_ROWS = 128


def _zstandard(raw: IO[bytes]) -> IO[bytes]:
    return import_extra("pyarrow", "tables").CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    None: lambda raw: raw,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


class Reader:
    """Reads one file once, and tells how far it has come."""

    def __init__(self, file: TextFile, encoding: str | None) -> None:
        self._file, self._path, self._encoding = file, file.path, encoding
        self.detected: str | None = None
        """Holds the encoding, if it was detected and is not UTF-8."""
        self.position: Callable[[], int] = lambda: 0
        """Returns how many of the file's bytes have been read."""

    def blocks(self) -> Iterator[str]:
        """Yields a plain file's text, with any line ending as `\\n`."""
        with self._text() as text:
            mark = "\ufeff"  # An encoding that states its byte order, such as utf-16-le, keeps it.
            while block := text.read(_BLOCK):
                if "\0" in block:
                    raise self._not_text()
                yield block.removeprefix(mark)
                mark = ""

    def json_records(self) -> Iterator[Record]:
        """Yields the objects of JSON Lines, or of one JSON array, which is read whole."""
        with self._text() as text:
            # Files that were joined with `cat` have a byte-order mark where each began.
            lines = ((n, line.lstrip("\ufeff")) for n, line in enumerate(text, 1) if line.strip())
            for number, line in itertools.islice(lines, 1):
                if line.lstrip().startswith("["):
                    for place, each in enumerate(self._parsed(line + text.read(), number), 1):
                        yield self._record(f"record {place}", each)
                else:
                    yield self._record(f"line {number}", self._parsed(line.rstrip(), number))
            for number, line in lines:
                yield self._record(f"line {number}", self._parsed(line.rstrip(), number))

    def parquet_records(self, wanted: Callable[[Sequence[str]], list[str]]) -> Iterator[Record]:
        """Yields the rows of a Parquet file, with the columns that `wanted` picks from all."""
        arrow = import_extra("pyarrow", "tables")
        parquet = import_extra("pyarrow.parquet", "tables")
        done = 0
        try:
            # Without a buffer, a whole row group is read at once, and that may be the whole file.
            with parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as table:
                rows = max(table.metadata.num_rows, 1)
                self.position = lambda: self._file.size * done // rows
                columns = wanted(table.schema_arrow.names)
                for batch in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                    for fields in batch.to_pylist():
                        done += 1
                        yield f"row {done}", fields
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{self._path} is not a whole Parquet file: {error}") from None

    def _parsed(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if "\0" in text:
                raise self._not_text() from None
            raise UsageError(
                f"{self._path}, line {first_line + error.lineno - 1}, is not valid JSON: "
                f"{error.msg.removesuffix(' at')} at column {error.colno}. The file should "
                "have one whole object on each line, or be one array of objects."
            ) from None

    def _record(self, place: str, value: Any) -> Record:
        if not isinstance(value, dict):
            raise UsageError(
                f'{self._path}, {place}, is no JSON object such as {{"text": "…"}}: '
                f"{json.dumps(value)[:60]}"
            )
        return place, value

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") as raw:
                self.position = lambda: self._file.size if raw.closed else raw.tell()
                with _DECOMPRESSORS[self._file.compression](raw) as stream:
                    yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"{self._path} is damaged or cut short: {error}") from None

    @contextlib.contextmanager
    def _text(self) -> Iterator[IO[str]]:
        if not (encoding := self._encoding):
            with self._bytes() as stream:
                encoding = encoding_of(stream)
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii")
        self.detected = None if is_utf8 or self._encoding else encoding
        try:
            with self._bytes() as stream:
                yield io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding)
        except UnicodeError as error:
            if is_utf8 and b"\0" in getattr(error, "object", b""):
                raise self._not_text() from None
            raise UsageError(
                f"{self._path} is not all {'UTF-8' if is_utf8 else encoding}{_near(error)}. "
                "Mend the file, or name its encoding with dataset.encoding=…"
            ) from None

    def _not_text(self) -> UsageError:
        return UsageError(
            f"{self._path} is not text, but binary data. Leave it out, or give it the suffix of "
            "its format or compression. If it is text, name its encoding with dataset.encoding=…"
        )


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    return f", as in {error.object[max(0, error.start - 30) : error.end + 10]!r}"
