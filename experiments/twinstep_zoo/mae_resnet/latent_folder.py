"""Defines `dataset=latent_folder`, which trains straight from a cache in the original's layout."""

import contextlib
import functools
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from twinstep import Data, Dataset, UsageError, files
from twinstep.caching import (
    Index,
    IndexBuilder,
    IndexContents,
    TextsWriter,
    evenly_spaced,
    indexed,
    indexed_listing,
)
from twinstep.datasets import Skipped, check_present, stable_hash
from twinstep.errors import listing
from twinstep.images import Damaged, read_bytes
from twinstep.settings import OPERATIONAL, DataPath, Folder, Positive
from twinstep_zoo.mae_resnet.latent_files import (
    RECORD,
    SKIP_ADVICE,
    SUFFIX,
    LatentFiles,
    read_pair,
)

_SAMPLED = 256
"""Sets how many files of a split are read and watched, since all would make indexing slow."""


@dataclass(frozen=True, kw_only=True)
class LatentFolder(Dataset):
    """Reads `ROOT/{train,val}/<class>/*.pt`. Batches have the columns `latent` and `label`."""

    root: DataPath
    """Names the cache. Its folder `val` may be absent, and the run is then not evaluated."""
    image_size: Positive | tuple[Positive, Positive] = 256
    """States the side of the encoded pictures, or their [height, width], which `predict` needs."""
    channels: Literal[1, 3] = 3
    """States whether the encoded pictures were grey (1) or RGB (3)."""
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Gives a damaged file zero weight and counts it, instead of stopping the run."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Sets where the index is kept. The default is `$XDG_CACHE_HOME/twinstep`."""

    def check(self) -> None:
        check_present("root", self.root)
        if not Path(self.root, "train").is_dir():
            raise UsageError(
                f"dataset.root={self.root} has no folder train. A cache of latents is laid out as "
                f"ROOT/{{train,val}}/<class>/*{SUFFIX}."
            )

    def open(self) -> Data:
        self.check()
        root, size = Path(self.root), self.image_size
        record = _record(root)
        names = [name for name in ("train", "val") if (root / name).is_dir()]
        indexes = {name: self._index(root / name) for name in names}
        classes = sorted(indexes["train"].notes["counts"])
        shape = tuple(indexes["train"].notes["shape"])
        splits = {n: self._split(root / n, index, classes, shape) for n, index in indexes.items()}
        facts = {
            "image_size": [size, size] if isinstance(size, int) else list(size),
            "channels": self.channels,
            "num_classes": len(classes),
            "class_names": classes,
            "latent_shape": list(shape),
        }
        return Data(
            train=splits["train"],
            val=splits.get("val"),
            fingerprint=f"{stable_hash(*(each.digest for each in indexes.values())):016x}",
            facts=facts | {key: record[key] for key in ("latent_scale",) if key in record},
        )

    def _index(self, folder: Path) -> Index:
        index = indexed(self.cache, folder, functools.partial(_build, folder), "latent files")
        Skipped(index.notes["skipped"]).report(folder)
        if (suspect := index.notes["suspect"]) and not self.skip_damaged:
            raise UsageError(f"{suspect} {SKIP_ADVICE}")
        return index

    def _split(
        self, folder: Path, index: Index, classes: Sequence[str], shape: tuple[int, ...]
    ) -> LatentFiles:
        counts, numbers = index.notes["counts"], {name: n for n, name in enumerate(classes)}
        if unknown := [name for name in counts if name not in numbers]:
            raise UsageError(f"{folder} has classes that train lacks: {listing(unknown)}.")
        if (found := tuple(index.notes["shape"])) != shape:
            raise UsageError(f"{folder} has latents of shape {found}, and train of {shape}.")
        return LatentFiles(
            folder=folder,
            names=index.texts("names"),
            labels=np.array([numbers[name] for name in counts], np.int32).repeat(
                [*counts.values()]
            ),
            shape=shape,
            skip_damaged=self.skip_damaged,
        )


def _record(root: Path) -> dict[str, object]:
    """Returns how the cache was made, if it was made here. One that is unfinished is refused."""
    record = {}
    with contextlib.suppress(OSError, ValueError):
        record = json.loads((root / RECORD).read_bytes())
    if not record.get("finished", True):
        raise UsageError(
            f"The cache {root} is unfinished. Repeat the `twinstep prepare` that began it."
        )
    return record


def _build(folder: Path, builder: IndexBuilder) -> IndexContents:
    names, counts, skipped = TextsWriter(), Counter[str](), Skipped()
    for prefix, found in files.walk(folder, functools.partial(indexed_listing, builder)):
        kept = []
        for name, size in zip(found.files, found.sizes, strict=True):
            if prefix and name.lower().endswith(SUFFIX):
                names.append(prefix + name)
                kept.append((files.normalised_name(prefix + name), size))
            else:
                skipped.add(f"file(s) that are not <class>/*{SUFFIX}", prefix + name)
        builder.digest(kept)
        if prefix:
            counts[files.normalised_name(prefix.partition("/")[0])] += len(kept)
    if not names:
        skipped.report(folder)
        raise UsageError(f"{folder} has no files <class>/*{SUFFIX}.")
    if empty := [folder / name for name, count in counts.items() if not count]:
        raise UsageError(f"There are no {SUFFIX} files in {listing(empty)}. Fill or remove it.")
    if odd := [name for name in counts if name != name.encode(errors="replace").decode()]:
        raise UsageError(f"{folder} has a class folder whose name is not UTF-8: {odd[0]!a}.")
    sampled = [folder / names[row] for row in evenly_spaced(len(names), _SAMPLED)]
    shape, suspect = _sample(sampled, builder)
    notes = {"counts": counts, "skipped": skipped.notes, "shape": shape, "suspect": suspect}
    return names.columns("names"), notes


def _sample(paths: Sequence[Path], builder: IndexBuilder) -> tuple[tuple[int, ...], str | None]:
    """Returns the files' commonest shape, and what is wrong with one of them, if anything is."""
    shapes, faults = {}, []
    for path in paths:
        builder.watch(path)
        try:
            builder.digest(zlib.crc32(read_bytes(path)))  # The files' sizes are all the same.
            shapes[path] = read_pair(path).shape[1:]
        except Damaged as error:
            faults.append(f"{path} {error}.")
    if not shapes:
        raise UsageError(f"{faults[0]} None of the {len(paths)} file(s) that were tried is usable.")
    ((shape, _),) = Counter(shapes.values()).most_common(1)
    faults += [
        f"{p} has latents of shape {s}, and not {shape}." for p, s in shapes.items() if s != shape
    ]
    return shape, next(iter(faults), None)
