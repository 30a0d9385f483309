"""Stands for a notebook: it has no main guard, and trains what only `__main__` holds.

Its arguments are a factor for the data, and overrides. It prints what it found as JSON.
"""

from __future__ import annotations

import functools
import json
import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import twinstep

FACTOR = float(sys.argv[1])
ROWS = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
SPLITS = {"train", "val", "test"}


@functools.cache
def slope():
    return FACTOR * np.arange(4, dtype=np.float32)


@dataclass
class Sizes:
    width: int = 8
    gain: float = 1.0


class Rows:
    def __init__(self, split):
        assert split in SPLITS
        self.rows = ROWS[:64] if split == "train" else ROWS[64:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x = self.rows[index].numpy()
        return {"x": x, "y": x @ slope()}


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Net(nn.Module):
    def __init__(self, activation: nn.Module, sizes: Sizes):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, sizes.width), activation, nn.Linear(sizes.width, 1)
        )

    def forward(self, batch, knobs):
        return {"loss": (self.layers(batch["x"])[:, 0] - batch["y"]).square()}


class Announce:
    def __call__(self, step, metrics):
        print(f"Announcing step {step}")


run = twinstep.train(
    "backend=lightning",
    "schedule.steps=4",
    "model.activation._target_=__main__.Swish",
    "model.sizes={width:5,gain:2}",
    "callbacks.announce._target_=__main__.Announce",
    *sys.argv[2:],
    model=Net,
    dataset=Rows,
)
net = twinstep.load_torch(run)
with torch.no_grad():
    loss = net({"x": ROWS[64:], "y": ROWS[64:] @ torch.from_numpy(slope())}, {})["loss"].mean()
assert type(net) is Net
print(json.dumps([str(run.path), run.results["eval/loss"], loss.item()]))
