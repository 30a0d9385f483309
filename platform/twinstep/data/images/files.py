"""Finds and reads pictures that are each a file of their own."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from twinstep.data.columns import Texts
from twinstep.data.images.decoding import SUFFIXES, is_image, read_bytes, upright_size
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder
from twinstep.data.skipped import Skipped
from twinstep.data.tree import Listing, list_folder, normalised_name, walk
from twinstep.errors import UsageError

SAMPLED = 1000
"""Sets how many files are read and watched, since doing so for all would make indexing slow."""
_SAMPLED_BYTES = 2**16
_UNREAD = (".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".nef", ".arw", ".dcm")


@dataclass(frozen=True)
class Files(Store):
    """Reads each row's picture from its own file."""

    root: Path
    """Names the folder that `names` start from."""
    names: Texts
    """Holds the path of each row's picture."""

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        """Returns the path of a row's picture."""
        return str(self.root / self.names[row])

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        """Reads and decodes a row's picture, uncropped and with the target's channels."""
        return target.decode(read_bytes(self.root / self.names[row]))

    def size(self, row: int, target: Preprocessing) -> tuple[int, int]:
        """Returns the width and height of a row's picture, without decoding it."""
        return upright_size(read_bytes(self.root / self.names[row]), target.max_pixels)

    def identity(self, row: int) -> bytes:
        """Returns what all names of a row's file have in common, links included."""
        path = os.path.join(self.root, self.names[row])  # noqa: PTH118
        with contextlib.suppress(OSError, ValueError):
            # A shared disk's device number differs between nodes, so size and time stand for it.
            if (status := os.stat(path)).st_ino:  # noqa: PTH116
                return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()
        return os.path.realpath(path).encode(errors="surrogateescape")


def indexed_listing(builder: IndexBuilder, folder: Path) -> Listing:
    """Lists a folder for an index, which then goes stale when the folder's entries change.

    The result has the sorted names `folders` and `files`, and the files' `sizes`. Hidden entries
    are left out. A build that resumes after an interruption reuses the listing.
    """
    return Listing(*builder.part(folder, lambda _: list_folder(folder, builder.meter.tick)))


def scan(
    builder: IndexBuilder, root: Path, skipped: Skipped | None = None, used: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[str], dict[str, int]]]:
    """Yields each folder's prefix, the names of its pictures, and the sizes of all its files.

    The other files are counted in `skipped`, unless they have a suffix that the caller has `used`.
    """
    meter, pictures, skipped = builder.meter, 0, skipped or Skipped()

    for prefix, found in walk(root, functools.partial(indexed_listing, builder)):
        meter.total = meter.total or len(found.folders)
        meter.done += prefix.count("/") == 1
        sizes = dict(zip(found.files, found.sizes, strict=True))
        names = [name for name in found.files if is_image(name)]
        for name in sorted(sizes.keys() - names):
            if not sizes[name] and not (link := root / prefix / name).exists():
                builder.watch(link)  # It may be a whole class, on a disk that is not mounted.
                skipped.add("link(s) to nothing", prefix + name)
            elif not name.lower().endswith(used):
                skipped.add(why_unread(name), prefix + name)
        if names:
            builder.digest([(normalised_name(prefix + name), sizes[name]) for name in names])
        pictures += len(names)
        yield prefix, names, sizes
    if not pictures:
        skipped.report(root)
        raise UsageError(f"{root} holds no pictures ({', '.join(SUFFIXES)}).")


def why_unread(name: str) -> str:
    """Describes, for `Skipped`, a file without the suffix of a picture that can be read."""
    if name.lower().endswith(_UNREAD):
        return f"{Path(name).suffix.lower()} picture(s), which cannot be read"
    return "file(s) without a picture's suffix"


def sample(builder: IndexBuilder, paths: Iterable[Path]) -> None:
    """Watches and hashes some files, since overwriting one does not change its folder's stamp."""
    for path in paths:
        builder.watch(path)
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            builder.digest(zlib.crc32(file.read(_SAMPLED_BYTES)))
