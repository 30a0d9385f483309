"""Implements the table's perceptron in torch. The bridge runs it on JAX."""

import itertools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from twinstep import Batch, Knobs, Outputs


class Perceptron(nn.Module):
    def __init__(self, widths: Sequence[int], dropout: float, target_std: float | None) -> None:
        """Takes the widths from input to output. Without `target_std`, the outputs are logits."""
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.target_std = target_std

    def outputs(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = self.dropout(F.relu(layer(features)))
        outputs: Tensor = last(features)
        return outputs.float()

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        outputs, label = self.outputs(batch["features"]), batch["label"]
        if self.target_std is None:
            loss = F.cross_entropy(outputs, label.long(), reduction="none")
            return {"loss": loss, "accuracy": (outputs.argmax(1) == label).float()}
        error = outputs[:, 0] - label
        own_units = error.detach() * self.target_std
        return {"loss": error.square(), "mae": own_units.abs(), "mse": own_units.square()}

    def predict(self, batch: Batch, knobs: Knobs) -> Outputs:
        return {"outputs": self.outputs(batch["features"])}
