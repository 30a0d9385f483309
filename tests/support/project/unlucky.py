"""The toy model, whose seed 1 crashes at a rate of 0.01 and blows up at a rate of 0.1."""

from dataclasses import dataclass

import numpy as np
import toy
import toy_torch


@dataclass(frozen=True, kw_only=True)
class Unlucky(toy.Toy):
    def torch(self, facts):
        return Net(self)

    def prepare(self, batch, draws, mode):
        due = draws.seed == 1 and mode == "train" and draws.step == 12
        return super().prepare(batch, draws, mode) | {"due": np.full(len(batch["x"]), due)}


class Net(toy_torch.Net):
    def forward(self, batch, knobs):
        if batch["due"].any() and knobs["lr"] > 0.05:
            self.head.weight.data.fill_(1e30)
        elif batch["due"].any() and knobs["lr"] > 0.005:
            raise OSError("<b>shard 7</b> is unreadable")
        return super().forward(batch, knobs)
