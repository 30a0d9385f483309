"""One split of any dataset of pictures."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from twinstep.contracts.data import Batch
from twinstep.contracts.draws import Draws
from twinstep.data.buckets import Buckets
from twinstep.data.captions import encode_captions
from twinstep.data.images.decoding import Damaged
from twinstep.data.images.transforms import Augmentation, Preprocessing
from twinstep.data.shuffling import shuffled, shuffled_locally
from twinstep.errors import UsageError

SKIP_ADVICE = (
    "Repair or remove it, or add dataset.skip_damaged=true to skip and count such examples."
)
_PLAINER = str.maketrans({"\r": "\n", "\N{NO-BREAK SPACE}": " ", "\0": None})


class Store(ABC):
    """Where examples lie, by row. What is wrong with one of them raises `Damaged`."""

    reads_best_in_order = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What lets the user find the example."""

    @abstractmethod
    def image(self, row: int, target: Preprocessing) -> Image.Image:
        """Whole, but with the target's channels."""

    def size(self, row: int, target: Preprocessing) -> tuple[int, int]:
        """Width and height, for which a store need not decode the picture."""
        return self.image(row, target).size

    def known_aspects(self) -> np.ndarray | None:
        """Height over width for every row, if that is known without opening the pictures."""
        return None

    def caption(self, row: int) -> str:
        raise Damaged("has no caption")

    def drawn_caption(self, row: int, drawn: np.ndarray) -> str:
        """One of several, chosen by two uniform numbers."""
        return self.caption(row)

    def ready(self, rows: np.ndarray, target: Preprocessing) -> np.ndarray | None:
        """The pixels of a whole batch, if they are stored as the target wants them."""
        return None


@dataclass(frozen=True)
class Split:
    store: Store
    digest: str
    """Changes with the store's content, and not with its place."""
    labels: np.ndarray | None = None
    """One for each row of the store. Without them, every label is 0."""
    rows: np.ndarray | None = None
    """The part of the store that belongs to this split, if not all of it does."""


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    split: Split
    target: Preprocessing
    augmentation: Augmentation | None = None
    skip_damaged: bool = False
    caption_bytes: int | None = None
    cache: str | None = None
    buckets: Buckets | None = None
    sizes: tuple[tuple[int, int], ...] = ()
    """For each bucket, the height and width that replace the target's."""

    def __len__(self) -> int:
        return len(self.split.store if self.split.rows is None else self.split.rows)

    def epoch_order(self, positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
        shuffle = shuffled_locally if self.split.store.reads_best_in_order else shuffled
        return shuffle(positions, size, *seed)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        split, rows, target = self.split, self._rows(indices), self._target(indices)
        labels = np.zeros(len(rows)) if split.labels is None else split.labels[rows]
        augmentation = self.augmentation if draws.stream == "train" else None
        if augmentation or (ready := split.store.ready(rows, target)) is None:
            batch = self._one_by_one(rows, target, augmentation, draws)
        else:
            batch = {"image": ready}
        return batch | {"label": labels.astype(np.int32)}

    def captions(self, indices: np.ndarray, draws: Draws) -> list[str]:
        """Those that `read` gives, from any buckets and without the pictures. Empty if damaged."""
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
        return checked_caption(self.split.store.drawn_caption(row, drawn), self.caption_bytes)


def checked_caption(text: str, most_bytes: int) -> str:
    caption = text.replace("\r\n", "\n").translate(_PLAINER).strip()
    if not caption:
        raise Damaged("has no caption")
    if (length := len(caption.encode())) > most_bytes:
        raise Damaged(f"has a caption of {length} bytes, above dataset.caption_bytes={most_bytes}")
    return caption
