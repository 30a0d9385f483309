"""Opens text files as they were downloaded or saved: compressed or not, with any line ending."""

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from twinstep import UsageError, terminal
from twinstep.files import encoding_of

STREAM = Path("-")
"""Stands for the standard input or output."""
_BCF = b"BCF\x02"
_BGZIP_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
"""Holds the empty block that ends every bgzip file. All blocks start with its first 16 bytes."""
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
    name = source_name(path)
    with _opened(path) as raw:
        try:
            _check_whole(raw)
            unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            stream = io.BufferedReader(unpacked, _BYTES_EXAMINED)
            start = stream.peek(_BYTES_EXAMINED)
            if start.startswith(_BCF):
                raise UsageError(f"{name} is BCF. Name it as a file, or use `bcftools view`.")
            for magic, packing in _OTHER_PACKINGS.items():
                if start.startswith(magic):
                    raise UsageError(
                        f"{name} is {packing}. Save it as uncompressed text, gzip or bgzip."
                    )
            if not encoding and (encoding := encoding_of(io.BytesIO(start))) != "utf-8-sig":
                terminal.warn(
                    f"{name} is not UTF-8, and is read as {encoding}. If that is wrong, save it as "
                    "UTF-8, or in training add dataset.encoding=…"
                )
            # Escapes keep names apart that differ only in a byte which cannot be decoded.
            with io.TextIOWrapper(stream, encoding, "backslashreplace") as text:
                yield text
        except UnicodeError as error:
            raise UsageError(
                f"{name} is not {encoding} ({error}). Save it as UTF-8, or in training set "
                "dataset.encoding."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{name} is damaged or cut short ({error}). Fetch it again.") from None


def source_name(path: Path) -> str:
    return "The standard input" if path == STREAM else str(path)


def is_bcf(path: Path) -> bool:
    with _opened(path) as raw, contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error):
        unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        return unpacked.read(len(_BCF)) == _BCF
    return False


def _opened(path: Path) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno(), "rb", closefd=False) if path == STREAM else path.open("rb")
    except OSError as error:
        raise UsageError(f"{source_name(path)} cannot be read: {error.strerror}.") from None


def _check_whole(raw: io.BufferedReader) -> None:
    """Raises `EOFError` for bgzip that ends between two blocks, which is still valid gzip."""
    if raw.seekable() and raw.peek(16).startswith(_BGZIP_END[:16]):
        size = os.fstat(raw.fileno()).st_size
        if os.pread(raw.fileno(), len(_BGZIP_END), max(size - len(_BGZIP_END), 0)) != _BGZIP_END:
            raise EOFError("bgzip's last block is missing")
