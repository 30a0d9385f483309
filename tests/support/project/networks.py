"""Networks, losses and data for `model=supervised`."""

from types import SimpleNamespace

import numpy as np
from torch import nn


class Tagged:
    """Sequences of vectors, with a class for each place, of which some are to be ignored."""

    def __init__(self, split):
        rng = np.random.default_rng(len(split))
        self.x = rng.normal(size=(37, 5, 4)).astype(np.float32)
        ignored = rng.random((37, 5)) < rng.random((37, 1))
        self.tags = np.where(ignored, -100, self.x[..., :3].argmax(-1))
        self.facts = {"num_classes": 3, "in_features": 4}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "labels": self.tags[index]}


class Tagger(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.out = nn.Linear(4, num_classes)

    def forward(self, x):
        return SimpleNamespace(logits=self.out(x))


def cnn(channels, num_classes, width=8):
    first = nn.Conv2d(channels, width, 3, 2, 1)
    return nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.Linear(64 * width, num_classes))


def quartic(output, target, scale=1.0):
    return scale * (output - target) ** 4
