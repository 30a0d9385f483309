"""Lists the files under a folder, sorted the same way on every machine."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from twinstep.errors import UsageError

_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


class Listing(NamedTuple):
    """Holds the sorted names of a folder's subfolders and files, and each file's size in bytes."""

    folders: list[str]
    files: list[str]
    sizes: list[int]


def normalised_name(name: str) -> str:
    """Returns a name in Unicode's NFC form, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def visible_entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yields a folder's entries, unsorted, without dotfiles and system folders like `__MACOSX`.

    A folder that cannot be read raises `UsageError`.
    """
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not is_hidden(entry.name))
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None


def list_folder(folder: Path, tick: Callable[[], None] = lambda: None) -> Listing:
    """Lists a folder's visible entries, and calls `tick` for each file.

    Links are followed. A broken one is listed as a file of size 0, so that it is not silently lost.
    """
    folders, sizes = [], {}
    for entry in visible_entries(folder):
        try:
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.is_file() or entry.is_symlink():
                tick()
                sizes[entry.name] = entry.stat().st_size
        except OSError:
            sizes[entry.name] = 0
    files = sorted(sizes, key=normalised_name)
    return Listing(sorted(folders, key=normalised_name), files, [sizes[name] for name in files])


def walk(
    root: Path, lister: Callable[[Path], Listing] = list_folder
) -> Iterator[tuple[str, Listing]]:
    """Yields the prefix, such as `""` or `"a/b/"`, and the listing of `root` and each folder in it.

    `lister` makes each listing, which has the sorted names `folders` and `files`, and the files'
    `sizes`. By default it leaves out hidden entries. The walk is depth first, and follows links
    unless they lead back to a folder above.
    """
    real = root.resolve()
    pending = [("", (*real.parents, real))]
    while pending:
        prefix, above = pending.pop()
        listing = lister(root / prefix)
        yield prefix, listing
        for name in reversed(listing.folders):
            path = above[-1] / name
            if (real := path.resolve() if path.is_symlink() else path) not in above:
                pending.append((f"{prefix}{name}/", (*above, real)))
