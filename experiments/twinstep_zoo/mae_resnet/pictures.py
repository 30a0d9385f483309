"""Draws three rows of pictures: the originals, the masked inputs and the filled-in results."""

import numpy as np

from twinstep import Evaluation
from twinstep_zoo.sheets import sheet

_EXAMPLES = 12


def reconstructions(evaluation: Evaluation) -> dict[str, np.ndarray]:
    batches = list(evaluation.outputs("reconstruct", samples=_EXAMPLES))
    image, mask, guess = (
        np.concatenate([b[k] for b in batches]) for k in ("image", "mask", "guess")
    )
    rows = np.stack([image, image * (1 - mask), np.where(mask > 0, guess, image)])
    return {"reconstructions": sheet(rows)}
