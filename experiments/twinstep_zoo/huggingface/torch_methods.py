"""Computes each task's loss and outputs, given one of transformers' networks and a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from twinstep import Batch, Facts, Knobs, Outputs, Ratio

IGNORED = -100
_TOP = 5


def next_token_loss(network: Any, batch: Batch, knobs: Knobs) -> Outputs:
    logits = network(input_ids=batch["input_ids"], use_cache=False).logits
    # Shifting the labels, and not the logits, saves a copy of the step's largest tensor.
    following = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), following.flatten(), reduction="none"
    )
    return {"loss": Ratio(losses.view_as(following).sum(1), (following != IGNORED).sum(1))}


def next_token(network: Any, batch: Batch, knobs: Knobs) -> Outputs:
    """Returns the logits of the token that follows each row's `last` position."""
    last, rows = batch["last"], torch.arange(len(batch["last"]), device=batch["last"].device)
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if "logits_to_keep" in inspect.signature(network.forward).parameters:
        return {"logits": network(**inputs, logits_to_keep=last).logits[rows, rows]}
    return {"logits": network(**inputs).logits[rows, last]}


def text_logits(network: Any, batch: Batch) -> Tensor:
    names = "input_ids", "attention_mask", "token_type_ids"
    return network(**{name: batch[name] for name in names if name in batch}).logits


@dataclass(frozen=True)
class ImageLogits:
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, network: Any, batch: Batch) -> Tensor:
        planes = (batch["image"] / 255).unbind(-1)
        if len(planes) == 1:
            planes *= len(self.mean)
        scaled = [(x - m) / s for x, m, s in zip(planes, self.mean, self.std, strict=True)]
        return network(pixel_values=torch.stack(scaled, 1)).logits


def classifier(logits_of: Callable[[Any, Batch], Tensor], facts: Facts) -> Mapping[str, Any]:
    def classes(network: Any, batch: Batch, knobs: Knobs) -> Outputs:
        logits, label = logits_of(network, batch).float(), batch["label"]
        outputs = {
            "loss": functional.cross_entropy(logits, label, reduction="none"),
            "accuracy": (logits.argmax(1) == label).float(),
        }
        if logits.shape[1] > 2 * _TOP:
            outputs["top5_accuracy"] = (logits.topk(_TOP).indices == label[:, None]).any(1).float()
        return outputs

    def regression(network: Any, batch: Batch, knobs: Knobs) -> Outputs:
        error = logits_of(network, batch).float()[:, 0] - batch["label"]
        unscaled = error * facts["target_std"]
        return {"loss": error**2, "mae": unscaled.abs(), "mse": unscaled**2}

    def predict(network: Any, batch: Batch, knobs: Knobs) -> Outputs:
        return {"outputs": logits_of(network, batch)}

    is_regression = facts.get("task") == "regression"
    return {"__call__": regression if is_regression else classes, "predict": predict}
