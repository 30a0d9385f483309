import os

import torch
from stranger import suffer
from torch import nn


class Net(nn.Module):
    """`TROUBLE` in the environment befalls the last rank from its eighth step on."""

    def __init__(self, features, width=8, scalar=False, skip=False, centre=False):
        super().__init__()
        self.stem, self.head = nn.Linear(features, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        if centre:
            self.register_buffer("centre", torch.zeros(features))
        self.scalar, self.skip, self.steps = scalar, skip, 0

    def forward(self, batch, knobs):
        ranks = torch.distributed
        last = not ranks.is_initialized() or ranks.get_rank() == ranks.get_world_size() - 1
        self.steps += self.training
        if self.steps > 7 and (last or os.environ.get("TROUBLE") == "warn"):
            suffer(os.environ.get("TROUBLE"))
        x = batch["x"]
        if hasattr(self, "centre"):
            if self.training:
                self.centre.lerp_(x.mean(0), 0.1)
            x = x - self.centre if not self.training else x
        x = self.stem(x)
        skipped = int(torch.randint(2, ())) if self.skip and self.training else None
        for number, block in enumerate(self.blocks):
            x = x if number == skipped else x + torch.tanh(block(x))
        errors = (self.head(x)[:, 0] - batch["y"]).square()
        return {"loss": errors.mean() if self.scalar else errors, "by_example": errors}
