"""A stack of residual MLPs of any size, its data, and Infinity without a trained tokenizer."""

from dataclasses import dataclass

import numpy as np

from twinstep import Data, Dataset, Definition
from twinstep.datasets import Arrays
from twinstep_zoo.infinity import BitTokenizer, Infinity


@dataclass(frozen=True, kw_only=True)
class Noise(Dataset):
    width: int

    def open(self):
        x = np.random.default_rng(0).standard_normal((4096, self.width), np.float32)
        return Data(train=Arrays({"x": x}), val=None, fingerprint="noise")


@dataclass(frozen=True, kw_only=True)
class Stack(Definition):
    width: int
    depth: int

    def initial(self, name, shape, rng):
        return (rng.random(shape, np.float32) - 0.5) / self.width**0.5

    def flax(self, facts, rngs):
        from stack_flax import Stack

        return Stack(self.width, self.depth, rngs)

    def torch(self, facts):
        from stack_torch import Stack

        return Stack(self.width, self.depth)


@dataclass(frozen=True, kw_only=True)
class UntrainedInfinity(Infinity):
    def initial(self, name, shape, rng):
        return (BitTokenizer() if name.startswith("tokenizer.") else super()).initial(
            name, shape, rng
        )
