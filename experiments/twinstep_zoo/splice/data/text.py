"""Opens text files as they were downloaded or saved: compressed or not, with any line ending."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from twinstep import UsageError, terminal
from twinstep.files import encoding_of

_BYTES_EXAMINED = 2**16
"""Limits the detection to a file's start. Only names and remarks can be other than ASCII."""
_OTHER_PACKINGS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x89HDF": "HDF5",
    b"\x43\x27\x41\x1a": "2bit",
}


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a text file, and detects gzip (which includes bgzip) by content, not by name."""
    try:
        raw = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    with raw:
        try:
            unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            stream = io.BufferedReader(unpacked, _BYTES_EXAMINED)
            start = stream.peek(_BYTES_EXAMINED)
            for magic, packing in _OTHER_PACKINGS.items():
                if start.startswith(magic):
                    raise UsageError(
                        f"{path} is {packing}. Save it as uncompressed text, gzip or bgzip."
                    )
            if not encoding and (encoding := encoding_of(io.BytesIO(start))) != "utf-8-sig":
                terminal.warn(
                    f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, save it as "
                    "UTF-8, or add dataset.encoding=…"
                )
            # Escapes keep names apart that differ only in a byte which cannot be decoded.
            with io.TextIOWrapper(stream, encoding, "backslashreplace") as text:
                yield text
        except UnicodeError as error:
            raise UsageError(f"{path} is not {encoding} ({error}). Set dataset.encoding.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
