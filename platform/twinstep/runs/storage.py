"""Moves files to and from buckets, through fsspec. Credentials are the libraries' own affair.

Only fsspec's methods for single files are used, since the others read `*` and `[` as wildcards.
"""

import functools
import secrets
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from twinstep.config.buckets import LIBRARIES, in_bucket
from twinstep.errors import UsageError, import_extra

_FILES_AT_ONCE = 4
_OPTIONS = {"s3": {"max_concurrency": 2}}
"""Keeps s3fs from holding ten parts of 50 MiB of each file, which is 2 GB in every rank."""


class StorageError(UsageError):
    """Reports a request to a bucket that failed. It says nothing of what the bucket holds."""


def check_writable(location: str) -> None:
    """Raises `UsageError` unless checkpoints can be kept at `location`. It leaves nothing there."""
    if in_bucket(location):
        _check_bucket(location.rstrip("/"))
        return
    try:
        nearest = next(each for each in (Path(location), *Path(location).parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(
            f"checkpoint.dir={location} cannot be written: {error.strerror}. Name another folder."
        ) from None


def _check_bucket(url: str) -> None:
    probe = f"{url}/.probe-{secrets.token_hex(6)}"
    try:
        files_under(probe)  # This comes first, as some servers create a bucket that is written to.
        write(f"{probe}/file", b"Twinstep checks that it can keep checkpoints here.")
        read(f"{probe}/file")
        listed = children(probe)
        remove(probe, ["file"])
        if listed != ["file"]:
            raise StorageError("A file that was written there is not listed.")
    except FileNotFoundError:
        raise UsageError(
            f"checkpoint.dir={url} is in a bucket that does not exist. Create it, or name another."
        ) from None
    except StorageError as error:
        raise UsageError(
            f"checkpoint.dir={url} cannot be used. {error} Check the endpoint, and that this "
            "machine's credentials may list, read, write and delete there."
        ) from None


def read(url: str) -> bytes:
    return bytes(_request(url, "cat_file", url))


def write(url: str, contents: bytes) -> None:
    _request(url, "pipe_file", url, contents)


def exists(url: str) -> bool:
    try:
        _request(url, "info", url)  # fsspec's own `exists` may take any error for a no.
    except FileNotFoundError:
        return False
    return True


def children(url: str) -> list[str]:
    """Returns the names of the files and folders that are directly in a folder."""
    try:
        paths = _request(url, "ls", url, detail=False)
    except FileNotFoundError:
        return []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def files_under(url: str) -> list[str]:
    """Returns the paths of all the files below a folder, relative to it."""
    start = f"{url.partition('://')[2]}/"
    return [path.removeprefix(start) for path in _request(url, "find", url)]


def upload(folder: Path, url: str, names: Iterable[str]) -> None:
    _for_each(names, lambda n: _request(f"{url}/{n}", "put_file", str(folder / n), f"{url}/{n}"))


def download(url: str, folder: Path, names: Iterable[str]) -> None:
    def get(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _request(f"{url}/{name}", "get_file", f"{url}/{name}", str(folder / name))

    _for_each(names, get)


def copy(url: str, target: str, names: Iterable[str]) -> None:
    _for_each(names, lambda n: _request(f"{url}/{n}", "cp_file", f"{url}/{n}", f"{target}/{n}"))


def remove(url: str, names: Iterable[str] | None = None) -> None:
    """Removes some of a folder's files, or by default all of them."""
    names = files_under(url) if names is None else names
    _for_each(names, lambda n: _request(f"{url}/{n}", "rm_file", f"{url}/{n}"))


def _for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(action, names))


def _request(url: str, method: str, *arguments: Any, **options: Any) -> Any:
    """Calls fsspec about `url`. A failure raises `FileNotFoundError`, or else `StorageError`."""
    scheme = url.partition("://")[0]
    import_extra(*LIBRARIES[scheme])
    try:
        return getattr(_file_system(scheme), method)(*arguments, **options)
    except FileNotFoundError:
        raise FileNotFoundError(f"{url} does not exist") from None
    except Exception as error:  # The clients' errors share no base class.
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise StorageError(f"A request for {url} failed with {cause}.") from error


@functools.cache
def _file_system(scheme: str) -> Any:
    import fsspec

    # Other ranks write to the same folders, so no listing may be remembered.
    return fsspec.filesystem(scheme, use_listings_cache=False, **_OPTIONS.get(scheme, {}))
