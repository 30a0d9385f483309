"""Small torch modules, each with one habit that once went wrong."""

import torch
from stranger_torch import Net
from torch import nn


class Normed(Net):
    def __init__(self, features):
        super().__init__(features, skip=True)
        self.blocks = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(2))


class Masked(nn.Module):
    """Its mean would divide by zero over rows without weight, and one row would lose its axis."""

    def __init__(self, features):
        super().__init__()
        self.head = nn.Linear(features, 1)

    def forward(self, batch, knobs):
        guesses, weight = self.head(batch["x"]).squeeze(), batch["weight"]
        errors = (guesses[:] - batch["y"]).square()
        return {"loss": (errors * weight).sum() / weight.sum(), "by_example": errors}


class Projected(nn.Module):
    """Draws a tensor, after its parameters, which it does not save."""

    def __init__(self, features):
        super().__init__()
        self.head = nn.Linear(8, 1)
        self.projection = torch.randn(features, 8)

    def guess(self, x):
        return self.head(x @ self.projection)[:, 0]

    def forward(self, batch, knobs):
        return {"loss": (self.guess(batch["x"]) - batch["y"]).square()}
