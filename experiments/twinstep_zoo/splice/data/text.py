"""Opens text files as they were downloaded or saved: compressed or not, with any line ending."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from twinstep import UsageError

_OTHER_PACKINGS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x89HDF": "HDF5",
    b"\x43\x27\x41\x1a": "2bit",
}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a text file, and detects gzip (which includes bgzip) by content, not by name."""
    try:
        raw = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    with raw:
        try:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = stream.peek(8)
            for magic, packing in _OTHER_PACKINGS.items():
                if start.startswith(magic):
                    raise UsageError(
                        f"{path} is {packing}. Save it as uncompressed text, gzip or bgzip."
                    )
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "replace") as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
