"""The 1,797 handwritten 8×8 digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from twinstep.config.types import Within
from twinstep.data.dataset import Arrays, Data, Dataset, fingerprint


@dataclass(frozen=True, kw_only=True)
class Digits(Dataset):
    fold: Annotated[int, Within(0, 4)] = 0
    """Every fifth digit is held out, starting with this one."""

    def open(self) -> Data:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
        labels = digits.target.astype(np.int32)
        held_out = np.arange(len(labels)) % 5 == self.fold
        return Data(
            train=Arrays({"image": images[~held_out], "label": labels[~held_out]}),
            val=Arrays({"image": images[held_out], "label": labels[held_out]}),
            fingerprint=fingerprint(images, labels, held_out),
            facts={
                "image_size": [8, 8],
                "channels": 1,
                "num_classes": 10,
                "class_names": [str(digit) for digit in range(10)],
            },
        )
