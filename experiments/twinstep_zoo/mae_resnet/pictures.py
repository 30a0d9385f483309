"""A sheet with three rows: originals, what the encoder saw, and the filled-in result."""

import numpy as np
from einops import rearrange, repeat

from twinstep.training.evaluation import Evaluation

_EXAMPLES, _SMALLEST_SIDE, _GAP = 12, 64, 2


def reconstructions(evaluation: Evaluation) -> dict[str, np.ndarray]:
    batches = list(evaluation.outputs("reconstruct", samples=_EXAMPLES))
    image, mask, guess = (
        np.concatenate([b[k] for b in batches]) for k in ("image", "mask", "guess")
    )
    rows = np.stack([image, image * (1 - mask), np.where(mask > 0, guess, image)])
    rows = rows[..., :3] if rows.shape[-1] >= 3 else rows[..., :1]
    pixels = np.round(127.5 * (np.clip(np.nan_to_num(rows), -1, 1) + 1)).astype(np.uint8)
    zoom = -(-_SMALLEST_SIDE // image.shape[1])
    pixels = repeat(pixels, "row n h w c -> row n (h i) (w j) c", i=zoom, j=zoom)
    pixels = np.pad(
        pixels, [(0, 0), (0, 0), (_GAP, _GAP), (_GAP, _GAP), (0, 0)], constant_values=255
    )
    return {"reconstructions": rearrange(pixels, "row n h w c -> (row h) (n w) c")}
