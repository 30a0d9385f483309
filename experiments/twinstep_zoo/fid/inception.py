"""Implements TensorFlow's Inception-v3 of 2015, for the weights that torch-fidelity publishes."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 299


@dataclass(frozen=True)
class Inception:
    weights: dict[str, Tensor]

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns pooled features and logits without their bias, for pixels from 0 to 255."""
        x = (_resizing(x.shape[2]) @ x @ _resizing(x.shape[3]).T - 128) / 128
        x = self._conv(self._conv(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", padded=False)
        x = F.max_pool2d(self._conv(x, "Conv2d_2b_3x3"), 3, 2)
        x = self._conv(self._conv(x, "Conv2d_3b_1x1"), "Conv2d_4a_3x3", padded=False)
        x = F.max_pool2d(x, 3, 2)
        for block in ("5b", "5c", "5d"):
            x = self._mixed(x, block, {"5x5": 2, "3x3dbl": 3})
        x = self._reduction(x, "6a", {"3x3": 0, "3x3dbl": 3})
        for block in ("6b", "6c", "6d", "6e"):
            x = self._mixed(x, block, {"7x7": 3, "7x7dbl": 5})
        x = self._reduction(x, "7a", {"3x3": 2, "7x7x3": 4})
        for block in ("7b", "7c"):
            x = self._mixed(x, block, {"3x3": 2, "3x3dbl": 3})
        features = x.mean((2, 3))
        return features, features @ self.weights["fc.weight"].T

    def _mixed(self, x: Tensor, block: str, depths: dict[str, int]) -> Tensor:
        prefix = f"Mixed_{block}.branch"
        # The released graph's last block uses max pooling, unlike the paper's.
        pool = F.max_pool2d if block == "7c" else _average
        branches = [self._chain(x, prefix + name, depth) for name, depth in depths.items()]
        pooled = self._conv(pool(x, 3, 1, 1), f"{prefix}_pool")
        return torch.cat([self._conv(x, f"{prefix}1x1"), *branches, pooled], 1)

    def _reduction(self, x: Tensor, block: str, depths: dict[str, int]) -> Tensor:
        branches = [self._chain(x, f"Mixed_{block}.branch{k}", n, 2) for k, n in depths.items()]
        return torch.cat([*branches, F.max_pool2d(x, 3, 2)], 1)

    def _chain(self, x: Tensor, name: str, depth: int, stride: int = 1) -> Tensor:
        """Applies a branch's numbered convolutions.

        The last one has the stride, and may fork into two that are named `a` and `b`.
        """
        for number in range(1, depth):
            x = self._conv(x, f"{name}_{number}")
        last = f"{name}_{depth}" if depth else name
        if f"{last}a.conv.weight" in self.weights:
            return torch.cat([self._conv(x, f"{last}a"), self._conv(x, f"{last}b")], 1)
        return self._conv(x, last, stride)

    def _conv(self, x: Tensor, name: str, stride: int = 1, padded: bool = True) -> Tensor:
        padding = "same" if padded and stride == 1 else "valid"
        x = F.conv2d(x, self.weights[f"{name}.conv.weight"], None, stride, padding)
        mean, variance, scale, shift = (
            self.weights[f"{name}.bn.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        return F.batch_norm(x, mean, variance, scale, shift, eps=1e-3).relu()


_average = functools.partial(F.avg_pool2d, count_include_pad=False)


def _resizing(source: int) -> Tensor:
    """Returns the matrix of TensorFlow 1's bilinear resize, which aligns the top left corners."""
    places = (torch.arange(_SIDE)[:, None] * (source / _SIDE)).clamp(max=source - 1)
    return (1 - (places - torch.arange(source)).abs()).relu()
