"""Predicts with a `LightningModule`'s `predict_step`, on a split of its data or on arrays."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.contracts.data import Batch, Collated
from twinstep.contracts.hooks import HookedModel
from twinstep.data.loaders.batching import of_collated
from twinstep.errors import UsageError
from twinstep.inference.trained import Trained
from twinstep.training.evaluation import held_out_pass
from twinstep.training.held_out import PassInOrder

_OUTPUTS = (".pt", ".npy", ".npz")


def predict_with_hooks(member: Trained, inputs: Sequence[str], output: Path, weights: str) -> None:
    if output.suffix not in _OUTPUTS:
        raise UsageError(f"-o {output.name} should end in {' or '.join(_OUTPUTS)}.")
    if member.world.size > 1:
        raise UsageError("A LightningModule predicts on one device. Remove backend.devices.")
    member.load_for_prediction(weights)
    model, hooks, plan = member.model, member.trainer.hooks, member.last_step
    assert isinstance(model, HookedModel) and hooks
    size = member.config.eval.batch_size or 1
    batches = _of_files(inputs, model, size) if inputs else _of_split(member)
    with hooks.evaluating(lasting=True, batches=[None]):
        for batch in batches:
            member.trainer.evaluate(batch, plan)
    hooks.write_predictions(output)
    hooks.tear_down()
    terminal.say(f"Written to {terminal.pasteable(output)}")


def _of_split(member: Trained) -> Iterator[Batch]:
    rows = held_out_pass(member.chosen_evaluation())
    if not isinstance(rows, PassInOrder):
        raise UsageError(
            "--split needs a datamodule, or a target for each split. Name input files."
        )
    return (batch for batch, _ in rows)


def _of_files(inputs: Sequence[str], model: HookedModel, size: int) -> Iterator[Batch]:
    """Yields the rows of `.npy` files as tensors, and those of `.npz` files as dictionaries."""
    for path in map(Path, inputs):
        arrays = _arrays(path)
        if len(counts := {each.shape[:1] for each in arrays.values()}) > 1 or counts & {(), (0,)}:
            raise UsageError(f"The arrays in {path} need a row for each of one or more examples.")
        for first in range(0, count := counts.pop()[0], size):
            rows = [
                {name: each[row] for name, each in arrays.items()}
                for row in range(first, min(first + size, count))
            ]
            examples = [each[""] for each in rows] if path.suffix == ".npy" else rows
            yield of_collated([Collated(model.collate(examples), len(rows))])


def _arrays(path: Path) -> dict[str, Any]:
    if path.suffix not in (".npy", ".npz"):
        raise UsageError(
            f"{path} is not a .npy or .npz file. For other inputs, give the data a "
            "predict_dataloader and use --split predict."
        )
    try:
        found = np.load(path)
        arrays = {"": found} if isinstance(found, np.ndarray) else dict(found)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read as arrays of numbers: {error}") from None
    if not arrays:
        raise UsageError(f"{path} holds no arrays.")
    return {n: a.astype(np.float32) if a.dtype == np.float64 else a for n, a in arrays.items()}
