"""Computes `scaled_dot_product_attention` with the JAX backend's fused attention."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from twinstep_bridge import internals
from twinstep_bridge.fused.embedded import embedded
from twinstep_bridge.known import KnownValues
from twinstep_jax import attention, blockwise


@dataclass(frozen=True)
class Attention:
    causal: bool
    scale: float
    mask_learns: bool

    def __call__(self, q: Array, k: Array, v: Array, mask: Array | None = None) -> list[Array]:
        """Takes arrays of shape (batch, head, token, channel)."""
        q, k, v = (jnp.repeat(e, q.shape[1] // e.shape[1], 1).swapaxes(1, 2) for e in (q, k, v))
        if mask is None and (not self.causal or q.shape[1] == k.shape[1]):
            return [attention.attend(q, k, v, causal=self.causal, scale=self.scale).swapaxes(1, 2)]
        ends = jnp.arange(1, q.shape[1] + 1)[None] if self.causal else None
        kernel = blockwise.attend_at_once if self.mask_learns else blockwise.attend
        return [kernel(q * self.scale, k, v, blockwise.Mask(ends, bias=mask)).swapaxes(1, 2)]


def replacement(
    known: KnownValues,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Declines dropout, which needs a draw for each score, and shapes that are unusual or wrong."""
    if dropout or not _is_usual(q, k, v, mask, enable_gqa):
        return NotImplemented
    if mask is not None and _is_causal(known, mask, q.shape[-2], k.shape[-2]):
        mask, causal = None, True
    inputs = [q, k, v] if mask is None else [q, k, v, mask[(None,) * (q.ndim - mask.ndim)]]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    function = Attention(causal, scale, mask is not None and mask.requires_grad)
    if q.ndim == 3:
        return embedded(function, *(each.unsqueeze(1) for each in inputs))[0].squeeze(1)
    return embedded(function, *inputs)[0]


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    if not all(e.ndim == q.ndim in (3, 4) and e.dtype == q.dtype and e.numel() for e in (q, k, v)):
        return False
    scores = *q.shape[:-1], k.shape[-2]
    return (
        q.is_floating_point()
        and (k.shape[0], k.shape[-1], k.shape[-2]) == (q.shape[0], q.shape[-1], v.shape[-2])
        and v.shape[0] == q.shape[0]
        and all(
            q.shape[-3] % each.shape[-3] == 0 if grouped else q.shape[-3] == each.shape[-3]
            for each in (k, v)
        )
        and (mask is None or _fits(mask, scores, q.dtype))
    )


def _fits(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, dtype)
        and mask.ndim <= len(scores)
        and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
    )


def _is_causal(known: KnownValues, mask: Tensor, queries: int, keys: int) -> bool:
    """Recognises a causal mask that was written out, since cuDNN's kernel is given no other."""
    if mask not in known or mask.requires_grad or mask.shape[-2:] != (queries, keys):
        return False
    values = known.computed(torch.ops.aten.alias.default, (mask,), {})
    with internals.plain_tensors():
        causal = torch.ones(queries, keys, dtype=torch.bool).tril()
        return bool((values == (causal if values.dtype == torch.bool else causal.log())).all())
