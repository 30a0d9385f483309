"""Reads batches from one split of any dataset of pictures."""

import contextlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from twinstep.contracts.data import Batch
from twinstep.contracts.draws import Draws
from twinstep.data.buckets import Buckets
from twinstep.data.captions import encode_captions
from twinstep.data.images.decoding import Damaged
from twinstep.data.images.transforms import Augmentation, Preprocessing
from twinstep.data.released import in_format_1
from twinstep.data.shuffling import shuffled, shuffled_locally
from twinstep.errors import UsageError

SKIP_ADVICE = (
    "Repair or remove it, or add dataset.skip_damaged=true to skip and count such examples."
)
_CAPTION_CLEANUP = str.maketrans({"\r": "\n", "\N{NO-BREAK SPACE}": " ", "\0": None})


class Store(ABC):
    """Gives access to stored examples by row. Its methods raise `Damaged` for an unusable one."""

    reads_best_in_order = False
    """Asks for a shuffle that keeps reads close together, as tar shards need."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """Returns a name by which the user can find the example, for error messages."""

    @abstractmethod
    def image(self, row: int, target: Preprocessing) -> Image.Image:
        """Returns a row's picture, uncropped and with the target's channels."""

    def size(self, row: int, target: Preprocessing) -> tuple[int, int]:
        """Returns a picture's width and height. A subclass may find them without decoding it."""
        return self.image(row, target).size

    def known_aspects(self) -> np.ndarray | None:
        """Returns height over width for every row, or None if the pictures must be measured."""
        return None

    def caption(self, row: int) -> str:
        """Returns a row's caption, or raises `Damaged` if it has none."""
        raise Damaged("has no caption")

    def drawn_caption(self, row: int, drawn: np.ndarray) -> str:
        """Returns the caption that goes into a batch, which by default is `caption(row)`.

        A subclass may choose among several with `drawn`, which holds two uniform random numbers.
        """
        return self.caption(row)

    def ready(self, rows: np.ndarray, target: Preprocessing) -> np.ndarray | None:
        """Returns a whole batch's pixels if they are stored in the target's shape, or else None."""
        return None


@dataclass(frozen=True)
class Split:
    """Describes one split of a dataset of pictures: a store, its labels and the rows to use."""

    store: Store
    """Gives the pictures and captions by row. `Listed` is one such store."""
    digest: str
    """Fingerprints the store. It must change with the content, and not when the files move."""
    labels: np.ndarray | None = None
    """Holds a class number for each row of the store. If it is None, every label is 0."""
    rows: np.ndarray | None = None
    """Lists the store's rows that belong to this split. None means all of them."""


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """Reads a `Split` as a `Source`, and decodes, crops and augments its pictures."""

    split: Split
    """Holds the examples."""
    target: Preprocessing
    """Sets the size and the channels of the pictures in a batch."""
    augmentation: Augmentation | None = None
    """Sets the random crop and flip for training. None gives centre crops."""
    skip_damaged: bool = False
    """Gives a damaged example zero weight, instead of raising `UsageError`."""
    caption_bytes: int | None = None
    """Sets the width of the column `caption`. None leaves the column out."""
    cache: str | None = None
    """Names the folder for the index of aspect ratios. None selects the default cache."""
    buckets: Buckets | None = None
    """Groups the examples by aspect ratio, once `in_buckets` has set it."""
    sizes: tuple[tuple[int, int], ...] = ()
    """Holds, for each bucket, the height and width that replace the target's."""
    measured_range: bool = False
    """Says that the target's `pixel_range` was not given, and so yields to a trained model's."""
    keeps_line_end_spaces: bool = field(default_factory=in_format_1)
    """Leaves the spaces at the ends of a caption's inner lines, as runs of format 1 do."""

    def __len__(self) -> int:
        return len(self.split.store if self.split.rows is None else self.split.rows)

    @property
    def has_labels(self) -> bool:
        """Says whether the column `label` holds classes, and not just zeros."""
        return self.split.labels is not None

    def epoch_order(self, positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
        """Shuffles like `shuffled`, but keeps reads close together if the store asks for that."""
        shuffle = shuffled_locally if self.split.store.reads_best_in_order else shuffled
        return shuffle(positions, size, *seed)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        """Returns the examples at `indices`, which must all be in one bucket.

        The batch has `image`, as uint8 of shape (n, height, width, channels), and `label`.
        `caption_bytes` adds `caption`, and `skip_damaged` adds `weight` and `damaged`. Pictures are
        augmented only if `draws.stream` is "train".
        """
        split, rows, target = self.split, self._rows(indices), self._target(indices)
        labels = np.zeros(len(rows)) if split.labels is None else split.labels[rows]
        augmentation = self.augmentation if draws.stream == "train" else None
        if augmentation or (ready := split.store.ready(rows, target)) is None:
            batch = self._one_by_one(rows, target, augmentation, draws)
        else:
            batch = {"image": ready}
        return batch | {"label": labels.astype(np.int32)}

    def captions(self, indices: np.ndarray, draws: Draws) -> list[str]:
        """Returns the captions that `read` would give, without reading the pictures.

        `indices` may span several buckets. A damaged caption comes back empty.
        """
        captions, rows = [""] * len(indices), self._rows(indices).tolist()
        for at, drawn in enumerate(draws.uniform("caption", 2)):
            with contextlib.suppress(Damaged):
                captions[at] = self._caption(rows[at], drawn)
        return captions

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.split.rows is None else self.split.rows[indices]

    def _target(self, indices: np.ndarray) -> Preprocessing:
        if not self.buckets:
            return self.target
        (bucket,) = np.unique(self.buckets.of[indices])
        height, width = self.sizes[bucket]
        return replace(self.target, height=height, width=width)

    def _one_by_one(
        self,
        rows: np.ndarray,
        target: Preprocessing,
        augmentation: Augmentation | None,
        draws: Draws,
    ) -> Batch:
        store = self.split.store
        images = np.zeros((len(rows), *target.shape), np.uint8)
        captions, damaged = [""] * len(rows), np.zeros(len(rows), bool)
        drawn, for_caption = Augmentation.draw(draws), draws.uniform("caption", 2)
        for at in np.argsort(rows).tolist():
            row = int(rows[at])
            wanted = augmentation.ahead_of(target, drawn[at]) if augmentation else target
            try:
                image, captions[at] = store.image(row, wanted), self._caption(row, for_caption[at])
            except Damaged as error:
                if not self.skip_damaged:
                    raise UsageError(f"{store.name(row)} {error}. {SKIP_ADVICE}") from None
                damaged[at] = True
                continue
            if augmentation:
                images[at] = target.pixels(augmentation.apply(image, target, drawn[at]))
            else:
                images[at] = target.pixels(target.centre_crop(image))
        batch: Batch = {"image": images}
        if self.caption_bytes:
            batch["caption"] = encode_captions(captions, self.caption_bytes)
        if self.skip_damaged:
            batch |= {"weight": (~damaged).astype(np.float32), "damaged": damaged}
        return batch

    def _caption(self, row: int, drawn: np.ndarray) -> str:
        if not self.caption_bytes:
            return ""
        caption = checked_caption(self.split.store.drawn_caption(row, drawn), self.caption_bytes)
        return caption if self.keeps_line_end_spaces else re.sub(r"[ \t]+\n", "\n", caption)


def checked_caption(text: str, most_bytes: int) -> str:
    caption = text.replace("\r\n", "\n").translate(_CAPTION_CLEANUP).strip()
    if not caption:
        raise Damaged("has no caption")
    if (length := len(caption.encode())) > most_bytes:
        raise Damaged(f"has a caption of {length} bytes, above dataset.caption_bytes={most_bytes}")
    return caption
