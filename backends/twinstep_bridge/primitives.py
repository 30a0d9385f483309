"""Rewrites torch's primitives, in which some decompositions end, as ATen's operators.

A lowering would not do for those that are views, since torch cannot functionalise them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

prims = torch.ops.prims


def _broadcast(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.view([sizes.get(each, 1) for each in range(len(shape))]).expand(shape)


def _iota(count: int, *, start: int, step: int, **options: Any) -> Tensor:
    return torch.arange(start, start + count * step, step, **options)


REWRITES: dict[Any, Callable[..., Tensor]] = {
    # torch would make this an alias, and a write to `torch.tensor(...)` would change the constant.
    torch.ops.aten.lift_fresh.default: torch.ops.aten.lift_fresh_copy.default,
    prims.broadcast_in_dim.default: _broadcast,
    prims.collapse_view.default: torch.flatten,
    prims.convert_element_type.default: lambda x, dtype: x.to(dtype, copy=True),
    prims.iota.default: _iota,
    prims.split_dim.default: lambda x, dim, outer: x.unflatten(dim, (outer, -1)),
    prims.squeeze.default: torch.squeeze,
    prims.transpose.default: torch.permute,
    prims.view_of.default: torch.ops.aten.alias,
}
