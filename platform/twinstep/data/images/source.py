"""One split of any dataset of pictures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from PIL import Image

from twinstep.data.captions import encode_captions
from twinstep.data.dataset import Batch
from twinstep.data.draws import Draws
from twinstep.data.images.decoding import Damaged
from twinstep.data.images.transforms import Augmentation, Preprocessing
from twinstep.data.order import shuffled, shuffled_locally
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

    def caption(self, row: int) -> str:
        raise Damaged("has no caption")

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

    def __len__(self) -> int:
        return len(self.split.store if self.split.rows is None else self.split.rows)

    def epoch_order(self, positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
        shuffle = shuffled_locally if self.split.store.reads_best_in_order else shuffled
        return shuffle(positions, size, *seed)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        split = self.split
        rows = indices if split.rows is None else split.rows[indices]
        labels = np.zeros(len(rows)) if split.labels is None else split.labels[rows]
        augmentation = self.augmentation if draws.stream == "train" else None
        ready = None if augmentation else split.store.ready(rows, self.target)
        batch = self._one_by_one(rows, augmentation, draws) if ready is None else {"image": ready}
        return batch | {"label": labels.astype(np.int32)}

    def _one_by_one(
        self, rows: np.ndarray, augmentation: Augmentation | None, draws: Draws
    ) -> Batch:
        store, target = self.split.store, self.target
        images = np.zeros((len(rows), *target.shape), np.uint8)
        captions, damaged = [""] * len(rows), np.zeros(len(rows), bool)
        drawn = Augmentation.draw(draws)
        for at in np.argsort(rows).tolist():
            row = int(rows[at])
            try:
                image, captions[at] = store.image(row, target), self._caption(row)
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

    def _caption(self, row: int) -> str:
        if not self.caption_bytes:
            return ""
        return checked_caption(self.split.store.caption(row), self.caption_bytes)


def checked_caption(text: str, most_bytes: int) -> str:
    caption = text.replace("\r\n", "\n").translate(_PLAINER).strip()
    if not caption:
        raise Damaged("has no caption")
    if (length := len(caption.encode())) > most_bytes:
        raise Damaged(f"has a caption of {length} bytes, above dataset.caption_bytes={most_bytes}")
    return caption
