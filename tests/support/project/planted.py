"""The toy model, with a porter's mistake in its torch twin."""

from dataclasses import dataclass

import numpy as np
from toy import Toy


@dataclass(frozen=True, kw_only=True)
class Planted(Toy):
    mistake: str

    def torch(self, facts):
        import torch
        from torch.nn import functional as F

        net = super().torch(facts)
        block = net.blocks[1]
        if self.mistake == "epsilon":
            block.norm.eps = 1e-5
        if self.mistake == "buried epsilon":
            norm = block.norm
            norm.forward = lambda x: F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, 1e-3)
        if self.mistake == "activation":
            block.forward = lambda x: x + block.down(torch.sigmoid(block.up(block.norm(x))))
        if self.mistake == "detach":
            block.forward = lambda x: x + block.down(torch.tanh(block.up(block.norm(x)).detach()))
        if self.mistake == "loss":
            net.register_forward_pre_hook(
                lambda _, given: ({**given[0], "y": -given[0]["y"]}, given[1])
            )
        if self.mistake == "shape":
            block.up.bias = None
        return net


@dataclass(frozen=True, kw_only=True)
class Branching(Toy):
    """Its torch twin looks at a value, and its pretrained part is nowhere to be had."""

    fixed = ("critic",)

    def fixed_weights(self):
        raise AssertionError("downloaded")

    def torch(self, facts):
        net = super().torch(facts)
        net.stem.register_forward_hook(lambda _, x, y: y if y.sum() > 0 else -y)
        return net


@dataclass(frozen=True, kw_only=True)
class Growing(Toy):
    """Each batch has a new shape."""

    def prepare(self, batch, draws, mode):
        padding = np.zeros((len(batch["x"]), draws.step + 1))
        return super().prepare(batch, draws, mode) | {"padding": padding}
