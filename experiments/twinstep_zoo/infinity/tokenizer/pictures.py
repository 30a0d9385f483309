"""Draws sheets of pictures above their reconstructions, for evaluation and for `predict`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinstep import Batch, Definition, Draws, Evaluation, Predictor, UsageError
from twinstep.images import find_images, read_for_prediction
from twinstep_zoo.infinity.saving import check_suffix, save
from twinstep_zoo.sheets import sheet

_EXAMPLES, MOST_PICTURES = 12, 64


def reconstructions(evaluation: Evaluation) -> dict[str, np.ndarray]:
    batches = evaluation.outputs("reconstruct", _EXAMPLES, "transformer")
    return {"reconstructions": _compared(list(batches))}


def predict(model: Definition, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
    check_suffix(output)
    if len(paths := find_images(inputs)) > MOST_PICTURES:
        raise UsageError(f"A sheet holds {MOST_PICTURES} pictures, but {len(paths)} were given.")
    batch = {"image": read_for_prediction(paths, predictor.facts)}
    batch = model.prepare(batch, Draws(0, "eval", 0, np.arange(len(paths))), "transformer")
    pixels = _compared([predictor.call("reconstruct", batch)])
    if predictor.writes:
        save(pixels, output)


def _compared(batches: Sequence[Batch]) -> np.ndarray:
    return sheet(np.stack([np.concatenate([b[k] for b in batches]) for k in ("image", "guess")]))
