"""Makes FSDP gather in 16 bits the weights that autocast would round anyway.

FSDP's own mixed precision rounds every parameter, a norm's too, so that sharding would change the
result. Here the first training pass of each kind gathers in float32, and shows which weights meet
nothing but a product under autocast. Rounding those before they are sent has no effect.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from twinstep_lightning import internals

_PRODUCTS = {
    *(F.linear, F.multi_head_attention_forward, torch.addmm),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}


class RoundedGathering:
    def __init__(self, twin: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._device = device
        self._rounded: dict[Hashable, list[list[bool]]] = {}
        blocks = [each for each in twin.modules() if isinstance(each, FSDPModule)]
        self._gathers = [_Gather(each, dtype) for each in blocks if internals.gathered(each)]

    @contextlib.contextmanager
    def training_pass(self, kind: Hashable) -> Iterator[None]:
        """Encloses a forward and a backward pass. Passes of one `kind` use their weights alike."""
        if kind not in self._rounded:
            with _Uses() as uses:
                yield
            self._rounded[kind] = self._agreed(uses.rounded - uses.exact)
            return
        for gather, rounded in zip(self._gathers, self._rounded[kind], strict=True):
            gather.rounded = rounded
        yield
        for gather in self._gathers:
            gather.rounded = ()

    def _agreed(self, rounded: set[int]) -> list[list[bool]]:
        blocks = [internals.gathered(gather.block) for gather in self._gathers]
        own = [id(whole) in rounded for block in blocks for whole, _ in block]
        everywhere = torch.tensor(own, dtype=torch.int32, device=self._device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
        return [part.bool().tolist() for part in everywhere.split([len(each) for each in blocks])]


class _Uses(TorchFunctionMode):
    """Sorts the ids of parameters by whether a use rounds them."""

    def __init__(self) -> None:
        self.rounded: set[int] = set()
        self.exact: set[int] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A call that returns no tensor asks for a shape or a type.
        for each in internals.tensors_in((args, kwargs)) if internals.tensors_in(result) else ():
            if isinstance(each, nn.Parameter):
                rounds = func in _PRODUCTS and torch.is_autocast_enabled(each.device.type)
                # Attention's extra key and value are joined to its activations, and not multiplied.
                rounds &= func is not F.multi_head_attention_forward or each.ndim < 3
                (self.rounded if rounds else self.exact).add(id(each))
        return result


class _Gather(internals.AllGather):
    """Replaces a block's all-gather, whose input is this rank's shards, one after the other."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        self.block, self._dtype = block, dtype
        self.rounded: Sequence[bool] = ()
        self._sizes = [size for _, size in internals.gathered(block)]
        block.set_custom_all_gather(self)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: Any = 0
    ) -> Any:
        if not any(self.rounded) or input_tensor.dtype != torch.float32:
            return super().__call__(output_tensor, input_tensor, group, bool(async_op))
        # The wide shards go first, which keeps them aligned.
        order = sorted(range(len(self._sizes)), key=self.rounded.__getitem__)
        dtypes = [self._dtype if self.rounded[i] else torch.float32 for i in order]
        lengths = [self._sizes[i] * each.itemsize for i, each in zip(order, dtypes, strict=True)]
        packed = input_tensor.new_zeros(group.size(), -(-sum(lengths) // 4)).view(torch.uint8)
        parts = packed[:, : sum(lengths)].split(lengths, dim=1)
        received = [part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)]
        wholes = output_tensor.view(group.size(), -1).split(self._sizes, dim=1)
        shards, rank = input_tensor.split(self._sizes), group.rank()
        internals.copy_each([each[rank] for each in received], [shards[i] for i in order])
        super().__call__(packed.view(-1), packed[rank], group)
        internals.copy_each([wholes[i] for i in order], received)
        return None
