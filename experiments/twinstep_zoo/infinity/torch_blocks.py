"""Defines the transformer's block in torch.

Attention heads are laid out as (batch, token, head, channel).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from twinstep_zoo.infinity.settings import EPS, Settings
from twinstep_zoo.layers.torch_ops import attend, layer_norm, unit

Cache = tuple[Tensor, Tensor]
"""Holds the rotated keys and the values of earlier scales."""


class Condition(NamedTuple):
    pooled: Tensor
    context: Tensor
    visible: Tensor
    """Marks the context's tokens that are not padding."""
    modulation: Tensor


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    (cos, sin), (u, v) = rotation, x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([u * cos - v * sin, u * sin + v * cos], -1).flatten(-2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mat_qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(width)) for _ in range(2))
        self.scale_mul_1H11 = nn.Parameter(torch.zeros(1, heads, 1, 1))

    def forward(
        self, x: Tensor, rotation: Tensor, mask: Tensor | None, cache: Cache | None
    ) -> tuple[Tensor, Cache]:
        q, k, v = self.mat_qkv(x).float().chunk(3, -1)
        q, k, v = (_split(each, self.heads) for each in (q + self.q_bias, k, v + self.v_bias))
        sharpness = self.scale_mul_1H11.clamp(max=math.log(100)).exp().reshape(-1, 1)
        q, k = rotated(unit(q) * sharpness, rotation), rotated(unit(k), rotation)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        return self.proj(attend(q, k, v, mask, scale=1.0).flatten(2)), (k, v)


class TextAttention(nn.Module):
    """Attends to text, for the pooling and the cross-attention, which supply their own queries."""

    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mat_kv = nn.Linear(text_width, 2 * width, bias=False)
        self.v_bias, self.proj = nn.Parameter(torch.zeros(width)), nn.Linear(width, width)

    def read(self, q: Tensor, text: Tensor, visible: Tensor) -> Tensor:
        k, v = self.mat_kv(text).chunk(2, -1)
        k, v = _split(k, self.heads), _split(v + self.v_bias, self.heads)
        return self.proj(attend(q, k, v, visible[:, None, None]).flatten(2))


class CrossAttention(TextAttention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, width, heads)
        self.mat_q = nn.Linear(width, width)

    def forward(self, x: Tensor, text: Tensor, visible: Tensor) -> Tensor:
        return self.read(_split(self.mat_q(x), self.heads), text, visible)


class Pooling(TextAttention):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__(width, text_width, heads)
        self.mat_q = nn.Parameter(torch.zeros(1, heads, width // heads))

    def forward(self, text: Tensor, visible: Tensor) -> Tensor:
        return self.read(self.mat_q.expand(len(text), -1, -1, -1), text, visible)[:, 0]


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, model: Settings) -> None:
        super().__init__()
        self.ada_gss = nn.Parameter(torch.zeros(1, 1, 6, model.width))
        self.sa = SelfAttention(model.width, model.heads)
        self.ca_norm = layer_norm(model.width, EPS)
        self.ca = CrossAttention(model.width, model.heads)
        self.ffn = FeedForward(model.width, model.hidden)

    def forward(
        self,
        x: Tensor,
        condition: Condition,
        rotation: Tensor,
        mask: Tensor | None = None,
        paths: Tensor | None = None,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        """Returns the new residual stream, and the cache extended by these tokens.

        `paths` is (batch, 2), and holds the drop-path factors of the two gated branches.
        """
        gate1, gate2, scale1, scale2, shift1, shift2 = (condition.modulation + self.ada_gss).unbind(
            2
        )
        if paths is not None:
            gate1, gate2 = gate1 * paths[:, 0, None, None], gate2 * paths[:, 1, None, None]
        mixed, seen = self.sa(modulated(x, scale1, shift1), rotation, mask, cache)
        x = x + gate1 * mixed
        x = x + self.ca(self.ca_norm(x), condition.context, condition.visible)
        return x + gate2 * self.ffn(modulated(x, scale2, shift2)), seen


def _split(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "b n (h d) -> b n h d", h=heads)
