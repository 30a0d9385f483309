"""Reads pictures of one size from NumPy's files, and from IDX files such as MNIST's."""

import gzip
import math
import struct
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import numpy as np

from twinstep import terminal
from twinstep.contracts.data import Data
from twinstep.contracts.settings import DataPath
from twinstep.data.columns import MappedArray
from twinstep.data.images.levels import PixelRange
from twinstep.data.images.pixels import Pixels
from twinstep.data.images.settings import ImageDataset, Size, check_present, sides, with_test
from twinstep.data.images.source import Split
from twinstep.data.images.splits import class_names, label_numbers, role_of, words
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.in_memory import fingerprint
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import report_splits
from twinstep.data.tree import list_folder
from twinstep.errors import UsageError, listing, suggest

MAX_LOADED_BYTES = 4 * 2**30
Loaders = Mapping[str, Callable[[], np.ndarray | MappedArray]]

_WORDS = {
    "images": {"x", "image", "images", "img", "imgs", "data"},
    "labels": {"y", "label", "labels", "target", "targets"},
}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(frozen=True, kw_only=True)
class ArrayImages(ImageDataset):
    root: DataPath
    """Names the folder or the file that holds the arrays."""
    images: str | None = None
    """Names the array of training images.

    By default it is the one with a name like `x_train`, `train-images` or `images`.
    """
    labels: str | None = None
    """Names the training labels. By default they have a name like `y_train` or `labels`."""
    val_images: str | None = None
    """Names the array of held-out images.

    By default it is the one with `val`, or else `test` or `t10k`, in its name.
    """
    val_labels: str | None = None
    """Names the held-out labels. By default they have a name like `y_val` or `test-labels`."""
    test_as_val: bool = True
    """Evaluates on the test split if there is no validation split. It then cannot steer the run.

    With false, `val_fraction` of the training examples is held out instead.
    """
    classes: tuple[str, ...] = ()
    """Lists the class names, in the order of their labels."""
    image_size: Size | None = None
    """Sets the side of the model's input, or [height, width]. The default is the stored size."""
    channels: Literal[1, 3] | None = None
    """Selects grey (1) or RGB (3). By default the pictures stay as they are stored."""
    augment: bool = False
    """Makes training crop and flip at random."""
    pixel_range: tuple[float, float] | None = None
    """Sets the values of black and white in arrays that are not uint8.

    By default they are chosen from a sample of the pictures, and printed.
    """

    @abstractmethod
    def loaders(self) -> Loaders:
        """Maps the name of each array to a function that reads it."""

    def check(self) -> None:
        check_present("root", self.root)
        self._names(self.loaders())

    def open(self) -> Data:
        check_present("root", self.root)
        loaders = self.loaders()
        stores, columns = [], []
        for images, labels in (names := self._names(loaders)):
            stores.append(Pixels(f"{images} in {self.root}", loaders[images]()))
            if labels:
                where = f"{labels} in {self.root}"
                columns.append((where, _label_column(loaders[labels](), len(stores[-1]), where)))
        if columns[1:] and not self.val_images and _are_hidden(columns[1][1], columns[0][1]):
            terminal.warn(
                f"{columns[1][0]} are all -1, so their {len(stores[1]):,} images are skipped, and "
                "a part of the training images is held out."
            )
            del stores[1], columns[1], names[1]
        self._report(names, loaders)
        given = bool(self.pixel_range)
        pixel_range = self._pixel_range([x for each in stores for x in each.levels(given)])
        classes = class_names([each for _, each in columns], self.classes) if columns else ()
        numbers = [label_numbers(each, classes, where) for where, each in columns]
        splits = [
            Split(store, store.digest(pixel_range) + fingerprint(*numbers), labels)
            for store, labels in zip_longest(stores, numbers)
        ]
        height, width, depth = stores[0].shape
        height, width = sides(self.image_size or (height, width))
        channels = self.channels or min(depth, 3)
        target = Preprocessing(
            height=height,
            width=width,
            channels=channels,
            resize=self.resize,
            pixel_range=pixel_range,
        )
        data = self.assemble(splits[0], splits[1] if splits[1:] else None, classes, target)
        has_test = any(_kind(name) == "images" and role_of(name) == "test" for name in loaders)
        test = partial(self._test, loaders, classes, pixel_range) if has_test else None
        return with_test(data, test, any(role_of(images) == "test" for images, _ in names[1:]))

    def _report(self, names: Sequence[tuple[str, str | None]], loaders: Loaders) -> None:
        """Prints which arrays went to which split, and warns of the other arrays and files."""
        splits = {n: "test" for n in loaders if _kind(n) != "?" and role_of(n) == "test"}
        for split, pair in zip(("train", "val"), names, strict=False):
            splits |= dict.fromkeys(filter(None, pair), split)
        report_splits(splits)
        skipped, root = Skipped(), Path(self.root)
        others = [n for n in list_folder(root).files if n not in loaders] if root.is_dir() else []
        for name in [*loaders, *(n for n in others if Path(n).stem not in loaders)]:
            if name not in splits:
                skipped.add("array(s) or file(s) that belong to no split", name)
        skipped.report(root)

    def _test(
        self, loaders: Loaders, classes: Sequence[str], pixel_range: PixelRange | None
    ) -> Split:
        def named(kind: str) -> str:
            found = sorted(n for n in loaders if _kind(n) == kind and role_of(n) == "test")
            if len(found) != 1:
                raise UsageError(
                    f"{self.root} should have one array of test {kind}, and has: "
                    f"{listing(found) or 'none'}."
                )
            return found[0]

        store = Pixels(f"{named('images')} in {self.root}", loaders[named("images")]())
        if not classes:
            return Split(store, store.digest(pixel_range))
        where = f"{named('labels')} in {self.root}"
        column = _label_column(loaders[named("labels")](), len(store), where)
        if _are_hidden(column, np.zeros(1)):
            raise UsageError(f"{where} are all -1, so they are hidden, and cannot be scored.")
        return Split(store, store.digest(pixel_range), label_numbers(column, classes, where))

    def _names(self, known: Collection[str]) -> list[tuple[str, str | None]]:
        """Returns the names of the image and label arrays for training and, if any, evaluation."""
        images = self._choose("images", known, "train", None)
        if not images and len(known) == 1:
            (images,) = known
        if not images:
            raise UsageError(
                f"{self.root} has no array that is named like training images. Name it with "
                f"dataset.images=… {suggest('', known)}"
            )
        labels = self._choose("labels", known, role_of(images))
        if self.val_images and not self.test_as_val:
            raise UsageError("dataset.test_as_val has no effect beside dataset.val_images.")
        roles = "val", *["test"] * self.test_as_val
        val = self._choose("val_images", set(known) - {images}, *roles)
        val_labels = self._choose("val_labels", known, *([role_of(val) or "val"] if val else []))
        if val_labels and not val:
            raise UsageError("dataset.val_labels needs dataset.val_images=…")
        if not labels and (val_labels or self.classes):
            raise UsageError(f"{images} in {self.root} has no labels. Add dataset.labels=…")
        if val and labels and not val_labels:
            raise UsageError(f"{val} in {self.root} has no labels. Add dataset.val_labels=…")
        return [(images, labels), *([(val, val_labels)] if val else [])]

    def _choose(self, key: str, known: Collection[str], *roles: str | None) -> str | None:
        if name := getattr(self, key):
            if name not in known:
                hint = suggest(name, sorted(known))
                raise UsageError(f"dataset.{key}={name} is not in {self.root}. {hint}")
            return str(name)
        for role in roles:
            found = sorted(n for n in known if key.endswith(_kind(n)) and role_of(n) == role)
            if len(found) > 1:
                raise UsageError(f"Choose dataset.{key}=… in {self.root} from: {listing(found)}.")
            if found:
                return found[0]
        return None

    def _files(self) -> list[Path]:
        root = Path(self.root)
        return [root / name for name in list_folder(root).files] if root.is_dir() else [root]


@dataclass(frozen=True, kw_only=True)
class NumpyImages(ArrayImages):
    """Reads a .npz file, a .npy file or a folder of .npy files, and memory-maps .npy files."""

    def loaders(self) -> Loaders:
        root = Path(self.root)
        if root.is_file() and root.suffix.lower() != ".npy":
            return {name: partial(_read_npz, root, name) for name in _npz_names(root)}
        found = (path for path in self._files() if path.suffix.lower() == ".npy")
        if not (loaders := {path.stem: partial(MappedArray, path) for path in found}):
            raise UsageError(f"{root} holds no .npy files. For a .npz file, name the file itself.")
        return loaders


@dataclass(frozen=True, kw_only=True)
class Idx(ArrayImages):
    """Reads a folder of IDX files, gzipped or not."""

    def loaders(self) -> Loaders:
        return {path.name.removesuffix(".gz"): partial(_read_idx, path) for path in self._files()}


def _kind(name: str) -> str:
    return next((kind for kind in ("labels", "images") if _WORDS[kind] & set(words(name))), "?")


def _are_hidden(labels: np.ndarray, training: np.ndarray) -> bool:
    """Says whether held-out labels are all -1, which published test sets use for "not told"."""
    numeric = labels.dtype.kind in "if" and training.dtype.kind in "biuf"
    return bool(numeric and (labels == -1).all() and not (training == -1).any())


def _label_column(stored: np.ndarray | MappedArray, count: int, where: str) -> np.ndarray:
    labels = stored.array if isinstance(stored, MappedArray) else stored
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "biufUS":
        raise UsageError(
            f"{where} is {labels.dtype} of shape {labels.shape}, but should have one number or "
            f"name for each of {count} images."
        )
    return labels.ravel()


def _check_fits(what: object, size: int) -> None:
    if size > MAX_LOADED_BYTES:
        raise UsageError(
            f"{what} has {size:,} bytes, above the {MAX_LOADED_BYTES:,} that are loaded whole. "
            "Save it as .npy, for dataset=arrays."
        )


def _npz_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is not a .npz file ({error}). Pickles are never loaded."
        ) from None


def _read_npz(path: Path, name: str) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            _check_fits(f"{name} in {path}", archive.getinfo(f"{name}.npy").file_size)
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{name} in {path} is not a whole array of numbers or text ({error}). "
            "Pickles are never loaded."
        ) from None


def _read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            # Browsers may unpack a download and keep its .gz name, so the content decides.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            zeros, code, axes = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _IDX_TYPES:
                raise ValueError("it does not start with an IDX header")
            shape, kind = (
                struct.unpack(f">{axes}I", file.read(4 * axes)),
                np.dtype(_IDX_TYPES[code]),
            )
            _check_fits(path, size := math.prod(shape) * kind.itemsize)
            if len(content := file.read(size + 1)) != size:
                raise ValueError(f"its header promises {size:,} bytes of data")
            return np.frombuffer(content, kind).reshape(shape)
    except (OSError, ValueError, EOFError, struct.error, zlib.error) as error:
        raise UsageError(f"{path} is not a whole IDX file ({error}).") from None
