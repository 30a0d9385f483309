"""Holds every use that the bridge makes of torch's private API."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from twinstep_lightning.internals import plain_tensors

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "plain_tensors"]

NEEDS_VALUE = fake_tensor.DataDependentOutputException
NEEDS_VALUE_FOR_SHAPE = fake_tensor.DynamicOutputShapeException
HAS_NO_SHAPE_RULE = fake_tensor.UnsupportedOperatorException
ASSERTIONS = (
    torch.ops.aten._assert_async.default,
    torch.ops.aten._assert_async.msg,
    torch.ops.aten._linalg_check_errors.default,
)
"""Lists the operators that must run although no result depends on them."""
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
"""Names the attributes in which every module keeps its tensors, its children and its hooks."""


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(decomposition_table)


def fake_mode() -> fake_tensor.FakeTensorMode:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def assert_later(condition: Tensor) -> None:
    """Asserts without reading the value, so that the assertion can be traced."""
    torch._assert_async(condition)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Hides torch's functions from every `TorchFunctionMode`, which also saves the modes' time."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def intercepting_tolist(handle: Callable[[Any, Tensor], Any]) -> Iterator[None]:
    """Gives `handle` the method and the fake tensor. No `TorchFunctionMode` sees this call."""
    kind: Any = fake_tensor.FakeTensor
    usual = kind.tolist

    def intercepted(tensor: Tensor) -> Any:
        return handle(usual, tensor)

    kind.tolist = intercepted
    try:
        yield
    finally:
        kind.tolist = usual


def make_real(fake: Tensor, values: Tensor) -> None:
    """Turns a fake tensor into a real one, for whoever holds it."""
    real = values.detach()
    torch._C._swap_tensor_impl(fake, real)
    fake.__class__, real.__class__ = real.__class__, fake.__class__
    fake.__dict__, real.__dict__ = real.__dict__, fake.__dict__


def make_graph(
    function: Callable[..., Any], inputs: list[Tensor], table: Mapping[Any, Any]
) -> fx.GraphModule:
    """Records the operators that a function applies to fake `inputs`."""
    return proxy_tensor.make_fx(function, table, "fake", _allow_non_fake_inputs=True)(*inputs)


def graph_in_progress() -> fx.Graph:
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer.graph


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Removes from the graph what is recorded meanwhile. No later operator may depend on it."""
    graph = graph_in_progress()
    count = len(graph.nodes)
    yield
    for node in reversed(list(graph.nodes)[count:]):
        graph.erase_node(node)


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    """Makes `torch.compile` call its functions as they are."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
    ):
        yield


def is_tracing() -> bool:
    """Says whether this thread is recording a graph."""
    return proxy_tensor.get_proxy_mode() is not None


def temporary_library(namespace: str) -> contextlib.AbstractContextManager[torch.library.Library]:
    """Holds kernels that replace torch's own until it is left."""
    return torch.library._scoped_library(namespace, "IMPL")


def schema(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return tree_map_only(Tensor, change, tree)


def map_leaves(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map_only(kind, change, tree)


def states_of_metric(attributes: Mapping[str, Any]) -> Collection[str]:
    """Names the states of the torchmetrics object that has these attributes."""
    return attributes.get("_defaults", ())


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """Counts the changes that were made to a tensor in place."""
    return tensor._version


def forward_number() -> int:
    """Returns the number of the autograd node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def backward_number() -> int | None:
    """Returns the number of the autograd node that is running, in a backward pass."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def gradient_hooks(parameter: Tensor) -> list[Any]:
    return list((parameter._backward_hooks or {}).values())


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def hooks_of(layer: nn.Module) -> list[Any]:
    tables = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks
    return [each for table in tables for each in table.values()]


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def unsaved_buffers(layer: nn.Module) -> dict[str, Any]:
    return {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}


@contextlib.contextmanager
def replaced_tensors(module: nn.Module, by_id: Mapping[int, Tensor]) -> Iterator[None]:
    """Replaces parameters and buffers wherever they are tied, and undoes any assignment to one."""
    holders: list[Any] = [
        e for layer in module.modules() for e in (layer._parameters, layer._buffers)
    ]
    before = [dict(each) for each in holders]
    for holder in holders:
        holder.update({name: by_id[id(each)] for name, each in holder.items() if id(each) in by_id})
    try:
        yield
    finally:
        for holder, contents in zip(holders, before, strict=True):
            holder.clear()
            holder.update(contents)
