"""Finds and reads pictures that are each a file of their own."""

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from twinstep import terminal
from twinstep.data.columns import Texts
from twinstep.data.images.decoding import SUFFIXES, is_image, read_bytes, upright_size
from twinstep.data.images.source import Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder
from twinstep.data.tree import Listing, list_folder, normalised_name, walk
from twinstep.errors import UsageError, listing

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


def indexed_listing(builder: IndexBuilder, folder: Path) -> Listing:
    """Lists a folder for an index, which then goes stale when the folder's entries change.

    The result has the sorted names `folders` and `files`, and the files' `sizes`. Hidden entries
    are left out. A build that resumes after an interruption reuses the listing.
    """
    return Listing(*builder.part(folder, lambda _: list_folder(folder, builder.meter.tick)))


def scan(builder: IndexBuilder, root: Path) -> Iterator[tuple[str, list[str], dict[str, int]]]:
    """Yields each folder's prefix, the names of its pictures, and the sizes of all its files."""
    meter, pictures, unread = builder.meter, 0, Counter[str]()

    for prefix, found in walk(root, functools.partial(indexed_listing, builder)):
        meter.total = meter.total or len(found.folders)
        meter.done += prefix.count("/") == 1
        sizes = dict(zip(found.files, found.sizes, strict=True))
        names = [name for name in found.files if is_image(name)]
        for name in sizes.keys() - names:
            if name.lower().endswith(_UNREAD):
                unread[Path(name).suffix.lower()] += 1
            elif not sizes[name] and not (link := root / prefix / name).exists():
                builder.watch(link)  # It may be a whole class, on a disk that is not mounted.
                terminal.warn(f"{link} is a link to nothing, and is left out.")
        if names:
            builder.digest([(normalised_name(prefix + name), sizes[name]) for name in names])
        pictures += len(names)
        yield prefix, names, sizes
    if unread:
        counts = listing(f"{count} {suffix}" for suffix, count in sorted(unread.items()))
        terminal.warn(f"{root} has pictures that cannot be read and are left out: {counts}.")
    if not pictures:
        raise UsageError(f"{root} holds no pictures ({', '.join(SUFFIXES)}).")


def sample(builder: IndexBuilder, paths: Iterable[Path]) -> None:
    """Watches and hashes some files, since overwriting one does not change its folder's stamp."""
    for path in paths:
        builder.watch(path)
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            builder.digest(zlib.crc32(file.read(_SAMPLED_BYTES)))
