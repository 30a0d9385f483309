"""A model with the harmless infinities that people write, and one planted fault."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.linear, self.fault = nn.Linear(4, 4), fault
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1), persistent=False)

    def forward(self, x, struck):
        h = self.linear(x)
        scores = h[:, :, None] * h[:, None, :] + self.mask
        hidden = torch.eye(4, dtype=torch.bool).roll(1, 1)
        if self.fault == "mask":
            hidden = hidden | struck[:, :, None]
        scores = scores.masked_fill(hidden, -torch.inf)
        h = (scores.softmax(-1) * h[:, None, :]).sum(-1)
        h = h + torch.empty_like(x).copy_(torch.where(x > 0, x.detach().log(), 0))
        if self.fault == "log":
            h = torch.log(h.square() + 1 - 1e3 * struck)
        if self.fault == "overflow":
            h = h + torch.exp(h + 1e3 * struck)
        if self.fault == "backward":
            h = torch.sqrt((h.square() + 1) * ~struck)
        return h


class Net(nn.Module):
    """The fault strikes the example whose `id` is `at`."""

    def __init__(self, fault=None, at=50):
        super().__init__()
        self.blocks, self.at = nn.ModuleList([Block(None), Block(fault)]), at

    def forward(self, batch, knobs):
        struck = (batch["id"] == self.at)[:, None]
        h = sum(block(batch["x"], struck) for block in self.blocks)
        return {"loss": (h.mean(1) - batch["y"]).square(), "best": h.new_tensor(torch.inf)}
