"""Lists and reads files in object stores and on the Hugging Face Hub, through fsspec.

Each read is one request for a range of bytes, so a failed one is simply made again. Credentials and
endpoints are the libraries' own affair.
"""

import functools
import io
import re
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from twinstep.config import buckets
from twinstep.errors import RunError, UsageError, import_extra, listing

T = TypeVar("T")

RETRIES = 10
ASKED_SINGLY = 16
"""Sets for how many names a request each is quicker than listing their folder."""
_STAMPS = "ETag", "etag", "blob_id", "LastModified", "updated"
_LIBRARIES = buckets.LIBRARIES | {"hf": ("huggingface_hub", "hub")}
_BLOCK = 2 * 2**20
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0
_LISTING_RETRIES = 2
"""Keeps the answer to a wrong endpoint or to missing credentials quick."""


def check_url(key: str, url: str) -> None:
    """Raises `UsageError` unless a library for the URL is installed. It makes no request."""
    scheme, _, path = url.partition("://")
    # A secret may have slashes. On the Hub, a name without a colon is followed by its revision.
    if secret := re.match(r"[^/]*:.*@" if scheme == "hf" else r"[^/]*(:.*)?@", path):
        raise UsageError(
            f"{key}={scheme}://***@{path[secret.end() :]} has credentials in it, which would be "
            "saved with the run. Give them in the environment, such as in AWS_PROFILE or HF_TOKEN."
        )
    if scheme not in _LIBRARIES:
        known = listing(f"{each}://" for each in _LIBRARIES)
        raise UsageError(f"{key}={url} is a URL, but not one of {known}. Download the data.")
    if not path.strip("/"):
        raise UsageError(f"{key}={url} names no bucket or repository.")
    import_extra(*_LIBRARIES[scheme])


def entries(url: str) -> dict[str, int | None]:
    """Returns the sizes of a folder's files by name, and None for each folder in it."""
    return {name: _size(info) for name, info in _infos_in(url).items()}


def _infos_in(url: str) -> dict[str, dict[str, Any]]:
    path = url.partition("://")[2].rstrip("/")
    found = _listed(url, lambda: _file_system(url).ls(path, detail=True))
    return {
        each["name"].rstrip("/").rpartition("/")[2]: each
        for each in found
        # A file lists itself, and so does the marker that some tools leave for a folder.
        if each["name"].rstrip("/").count("/") > path.count("/")
    }


def size_of(url: str) -> int | None:
    """Returns a file's size, or None for a folder. Raises `FileNotFoundError` for neither."""
    return _size(_info(url))


def stamps(urls: Sequence[str]) -> list[str]:
    """Returns each file's ETag, hash or time, which changes when the file is replaced."""
    infos_in = functools.cache(_infos_in)

    def stamp(url: str) -> str:
        folder, _, name = url.rpartition("/")
        try:
            info = _info(url) if len(urls) <= ASKED_SINGLY else infos_in(folder)[name]
        except (KeyError, FileNotFoundError):
            raise UsageError(f"{url} is gone since the run started.") from None
        return next((str(info[key]) for key in _STAMPS if info.get(key)), "")

    return [stamp(url) for url in urls]


def _info(url: str) -> dict[str, Any]:
    return _listed(url, lambda: _file_system(url).info(url.partition("://")[2].rstrip("/")))


def _size(info: dict[str, Any]) -> int | None:
    return int(info["size"]) if info["type"] == "file" else None


def _listed(url: str, request: Callable[[], T]) -> T:
    try:
        return _retried(request, _LISTING_RETRIES, threading.Event())
    except FileNotFoundError:
        raise
    except Exception as error:
        raise UsageError(
            f"{url} cannot be listed: {_cause(error)}. Check the endpoint, and that this machine's "
            "credentials may list and read there."
        ) from None


def opened(url: str, size: int, retries: int, closing: threading.Event | None = None) -> IO[bytes]:
    """Opens a file to be read in blocks. Once `closing` is set, a failed request is given up."""
    return io.BufferedReader(_Ranges(url, size, retries, closing or threading.Event()), _BLOCK)


class _Ranges(io.RawIOBase):
    def __init__(self, url: str, size: int, retries: int, closing: threading.Event) -> None:
        self._url, self._size, self._retries, self._closing = url, size, retries, closing
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (length := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        # These are no `OSError`, which a reader might take for damage to the file, and skip.
        try:
            buffer[:length] = _retried(lambda: self._fetch(length), self._retries, self._closing)
        except FileNotFoundError:
            raise UsageError(f"{self._url} is gone since the run started.") from None
        except PermissionError as error:
            raise UsageError(f"{self._url} may not be read: {_cause(error)}.") from None
        except Exception as error:
            raise RunError(
                f"{self._url} could not be read in {self._retries + 1} attempt(s): "
                f"{_cause(error)}. Repeat the command to continue, or raise dataset.retries."
            ) from None
        self._at += length
        return length

    def _fetch(self, length: int) -> bytes:
        # The Hub's files would otherwise read on past the range, into a cache that is thrown away.
        options = {"cache_type": "none"} if self._url.startswith("hf:") else {}
        path, end = self._url.partition("://")[2], self._at + length
        content: bytes = _file_system(self._url).cat_file(path, start=self._at, end=end, **options)
        if len(content) != length:
            raise OSError(f"{len(content):,} bytes came in the place of {length:,}")
        return content


def _retried(request: Callable[[], T], retries: int, closing: threading.Event) -> T:
    for attempt in range(retries):
        try:
            return request()
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:  # The clients' errors share no base class.
            if closing.wait(min(_FIRST_WAIT * 2 ** min(attempt, 16), _LONGEST_WAIT)):
                raise
    return request()


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"


def _file_system(url: str) -> Any:
    return _of_scheme(url.partition("://")[0])


@functools.cache
def _of_scheme(scheme: str) -> Any:
    import fsspec

    # The Hub's file system needs its listings, or it would ask for a file's size at every read.
    return fsspec.filesystem(scheme, **({} if scheme == "hf" else {"use_listings_cache": False}))
