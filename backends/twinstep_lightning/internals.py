"""Holds every use of torch's private API. `pyproject.toml` bounds the versions that have it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

Shards = list[Tensor]
AllGather = DefaultAllGather

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, in the same memory. `to_local` would go through autograd."""
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def sharded_like(whole: Tensor, shard: Tensor) -> Tensor:
    """Undoes `local`. `from_local` would move a shard that is on the CPU to the mesh's device."""
    return DTensor(shard, whole._spec, requires_grad=False) if isinstance(whole, DTensor) else shard


def gathered(block: Any) -> list[tuple[Tensor | None, int]]:
    """Lists a block's whole parameters, or None before their first use, and their shards' sizes."""
    group = block._get_fsdp_state()._fsdp_param_group
    return [
        (getattr(each, "_unsharded_param", None), each.padded_sharded_param_size.numel())
        for each in (group.fsdp_params if group else ())
    ]


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Keeps the operations inside from every function mode and dispatch mode."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(nested: Any) -> Shards:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor)]


def fused_adamw(lists: list[Shards], **options: Any) -> None:
    """Makes one update. `lists` are the weights, the gradients, both moments and the counts."""
    arguments: Any = *lists[:4], [], lists[4]
    torch._fused_adamw_(*arguments, **options, amsgrad=False, maximize=False)


def fused_sgd(weights: Shards, gradients: Shards, momenta: Shards, **options: Any) -> None:
    options |= {"dampening": 0.0, "nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_(weights, gradients, momenta, **options)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`. It has no gradient."""
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, dense, bias, "none", [], "")


def copy_each(targets: Shards, sources: Shards) -> None:
    torch._foreach_copy_(targets, sources)


def scale_each(tensors: Shards, factor: Any) -> None:
    torch._foreach_mul_(tensors, factor)


def lerp_each(tensors: Shards, ends: Shards, weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def norm_of_each(tensors: Shards) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def last_value_of(metric: Any) -> Any:
    """Returns what a torchmetrics object gave for the batch that it was last called on."""
    return metric._forward_cache


def initial_state_of(metric: Any) -> dict[str, Any]:
    return dict(metric._defaults)


def compiled_graphs() -> int:
    """Returns how many graphs `torch.compile` has made in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def never_compile(function: Callable[..., Any]) -> None:
    """Acts as `torch.compiler.disable`, but in place and without importing the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identifies a storage. A fake one has no `data_ptr`."""
    return int(storage._cdata)


def fake_mode() -> Any:
    """Returns a context whose tensors have no values, but choose kernels as real ones do."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def replace_tensors(module: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    """Swaps every parameter and buffer, without the checks and hooks of an assignment."""
    tables: Iterable[Any] = (t for m in module.modules() for t in (m._parameters, m._buffers))
    for table in tables:
        table.update({name: replacement(t) for name, t in table.items() if t is not None})


def running_node() -> Any:
    """Returns the node of the autograd graph whose backward pass is running, if any is."""
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def newest_node_number() -> int:
    """Returns the `number_of` this thread's newest node, which is made before its operator runs."""
    return int(torch.autograd._get_sequence_nr()) - 1


class OperatorWatcher(TorchDispatchMode):
    """Calls `saw` after every ATen operator while it is entered, also in a backward pass."""

    def saw(self, operator: Any, args: Any, kwargs: Any, result: Any, tensors: Shards) -> None:
        """Handles one operator's call. `tensors` lists the tensors in `result`."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw(func.overloadpacket, args, kwargs or {}, result, tensors_in(result))
        return result
