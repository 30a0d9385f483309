"""Defines the transformer's block in torch.

Attention heads are laid out as (batch, token, head, channel).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from twinstep_lightning.attention import attend, attend_block_causal
from twinstep_zoo.infinity.settings import EPS, Settings
from twinstep_zoo.layers.torch_ops import layer_norm, unit

Cache = tuple[Tensor, Tensor]
"""Holds the rotated keys and the values of earlier scales."""


class Condition(NamedTuple):
    pooled: Tensor
    context: Tensor
    text_lengths: Tensor
    """Counts the context's tokens that are not padding."""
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
        self, x: Tensor, rotation: Tensor, lengths: Sequence[int] | None, cache: Cache | None
    ) -> tuple[Tensor, Cache]:
        q, k, v = self.mat_qkv(x).chunk(3, -1)
        q, k, v = q + self.q_bias, k.float(), _biased(v, self.v_bias)
        q, k, v = (_split(each, self.heads) for each in (q, k, v))
        sharpness = self.scale_mul_1H11.clamp(max=math.log(100)).exp().reshape(-1, 1)
        q, k = rotated(unit(q) * sharpness, rotation), rotated(unit(k), rotation)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        if lengths is None:
            mixed = attend(q, k, v, scale=1.0)
        else:
            mixed = attend_block_causal(q, k, v, lengths, scale=1.0)
        return self.proj(mixed.flatten(2)), (k, v)


class TextAttention(nn.Module):
    """Attends to text, for the pooling and the cross-attention, which supply their own queries."""

    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mat_kv = nn.Linear(text_width, 2 * width, bias=False)
        self.v_bias, self.proj = nn.Parameter(torch.zeros(width)), nn.Linear(width, width)

    def read(self, q: Tensor, text: Tensor, text_lengths: Tensor) -> Tensor:
        k, v = self.mat_kv(text).chunk(2, -1)
        k, v = _split(k, self.heads), _split(_biased(v, self.v_bias), self.heads)
        return self.proj(attend(q, k, v, key_lengths=text_lengths).flatten(2))


class CrossAttention(TextAttention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, width, heads)
        self.mat_q = nn.Linear(width, width)

    def forward(self, x: Tensor, text: Tensor, text_lengths: Tensor) -> Tensor:
        return self.read(_split(self.mat_q(x), self.heads), text, text_lengths)


class Pooling(TextAttention):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__(width, text_width, heads)
        self.mat_q = nn.Parameter(torch.zeros(1, heads, width // heads))

    def forward(self, text: Tensor, text_lengths: Tensor) -> Tensor:
        return self.read(self.mat_q.expand(len(text), -1, -1, -1), text, text_lengths)[:, 0]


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
        lengths: Sequence[int] | None = None,
        paths: Tensor | None = None,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        """Returns the new residual stream, and the cache extended by these tokens.

        `lengths` counts the tokens of each scale, and is None if `x` holds a single scale.
        `paths` is (batch, 2), and holds the drop-path factors of the two gated branches.
        """
        gate1, gate2, scale1, scale2, shift1, shift2 = (condition.modulation + self.ada_gss).unbind(
            2
        )
        if paths is not None:
            gate1, gate2 = gate1 * paths[:, 0, None, None], gate2 * paths[:, 1, None, None]
        mixed, seen = self.sa(modulated(x, scale1, shift1), rotation, lengths, cache)
        x = x + gate1 * mixed
        x = x + self.ca(self.ca_norm(x), condition.context, condition.text_lengths)
        return x + gate2 * self.ffn(modulated(x, scale2, shift2)), seen


def _split(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "b n (h d) -> b n h d", h=heads)


def _biased(values: Tensor, bias: Tensor) -> Tensor:
    """Adds the bias, and keeps the values' dtype, in which attention multiplies."""
    return (values + bias).to(values.dtype)
