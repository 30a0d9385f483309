"""Makes FSDP gather in 16 bits the weights that autocast would round anyway.

FSDP's own mixed precision rounds every parameter, a norm's too, so that sharding would change the
result. Here the first training pass of each kind gathers in float32, and shows which weights meet
nothing but a product under autocast. Rounding those before they are sent has no effect, unless a
later pass uses them in another way, which is reported.
"""

import contextlib
import itertools
import warnings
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

_ROUNDED_TOO_EARLY = (
    "A weight of shape {} was gathered in 16 bits, because the first step only multiplied by it, "
    "and a later step has used it in float32. It saw rounded values, and a resumed run may differ "
    "in the last digits. Set backend.gather_rounded=false to avoid that."
)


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
        with _Uses() as uses:
            yield
        for gather in self._gathers:
            for whole, _ in itertools.compress(internals.gathered(gather.block), gather.rounded):
                if whole is not None and id(whole) in uses.exact:
                    warnings.warn(_ROUNDED_TOO_EARLY.format(tuple(whole.shape)), stacklevel=1)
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
        given = (*args, *kwargs.values()) if kwargs else args
        weights = _parameters_in(given)
        # A call that returns no tensor asks for a shape or a type.
        for each in weights if weights and internals.tensors_in(result) else ():
            rounds = func in _PRODUCTS and torch.is_autocast_enabled(each.device.type)
            # Attention's extra key and value are joined to its activations, and not multiplied.
            rounds &= func is not F.multi_head_attention_forward or each.ndim < 3
            (self.rounded if rounds else self.exact).add(id(each))
        return result


def _parameters_in(given: Sequence[Any]) -> list[nn.Parameter]:
    """Runs for every operation of a step, for which torch's general trees are too slow."""
    found = []
    for each in given:
        if type(each) is nn.Parameter:
            found.append(each)
        elif isinstance(each, tuple | list):
            found += _parameters_in(each)
    return found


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
