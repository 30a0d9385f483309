"""Provides the 1,797 handwritten 8×8 digits of Alpaydin and Kaynak (UCI), from scikit-learn."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from twinstep.contracts.data import Data, Dataset
from twinstep.contracts.settings import Within
from twinstep.data.in_memory import Arrays, fingerprint


@dataclass(frozen=True, kw_only=True)
class Digits(Dataset):
    fold: Annotated[int, Within(0, 4)] = 0
    """Every fifth digit is held out, starting with this one."""
    zoom: Annotated[int, Within(1, 32)] = 1
    """Each pixel is repeated this many times along both sides."""

    def open(self) -> Data:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
        images = images.repeat(self.zoom, axis=1).repeat(self.zoom, axis=2)
        labels = digits.target.astype(np.int32)
        held_out = np.arange(len(labels)) % 5 == self.fold
        return Data(
            train=Arrays({"image": images[~held_out], "label": labels[~held_out]}),
            val=Arrays({"image": images[held_out], "label": labels[held_out]}),
            fingerprint=fingerprint(images, labels, held_out),
            facts={
                "image_size": list(images.shape[1:3]),
                "channels": 1,
                "num_classes": 10,
                "class_names": [str(digit) for digit in range(10)],
            },
        )
