"""Defines small operations in torch. `flax_ops` has their counterparts, in the same order."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep_lightning import attention


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attends under any `mask` of shape (batch, head, query, key), true where a key is visible.

    Such a mask takes memory for every pair of tokens, which the backend's own `attend` avoids.
    """
    if mask is None:
        return attention.attend(q, k, v, causal=causal, scale=scale)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    return mixed.transpose(1, 2)


def self_attend(qkv: Tensor, heads: int, causal: bool = False) -> Tensor:
    """Applies self-attention to a fused projection of shape (batch, token, 3·width).

    The result has the heads concatenated, as (batch, token, width).
    """
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(-3)
    return attend(q, k, v, causal=causal).flatten(-2)


def unit(x: Tensor, dim: int = -1) -> Tensor:
    """Scales vectors to an L2 norm of 1."""
    return F.normalize(x, dim=dim, eps=1e-12)


def signed(image: Tensor) -> Tensor:
    """Converts bytes to floats in [−1, 1]. Floats are taken to be in that range already."""
    return image if image.is_floating_point() else image / 127.5 - 1


def conv(c_in: int, c_out: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, size, stride, padding=size // 2, groups=groups)


def layer_norm(width: int, eps: float = 1e-6) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps)


def float32(like: Tensor) -> AbstractContextManager[object]:
    """Returns a context that turns autocast off, whatever `backend.precision` is."""
    return torch.autocast(like.device.type, enabled=False)
