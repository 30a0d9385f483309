"""Records a torch function's forward and backward passes as one graph, without any mutation."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution

from twinstep_bridge import internals, primitives, python_state, randomness
from twinstep_bridge.dtypes import to_torch
from twinstep_bridge.fused import fusing
from twinstep_bridge.lines import untraceable
from twinstep_bridge.lowering import COTANGENT, Lowered
from twinstep_bridge.registry import lowering_of
from twinstep_bridge.watching import FunctionWatcher, Operation, Watcher, annotate

Tensors = dict[str, Tensor]
Results = tuple[Tensor | None, Any]
"""Holds the tensor to differentiate, if there is one, and a tree of other results."""

_MOST_PASSES = 4


@dataclass(frozen=True)
class Call:
    """Describes a call of a module, as a function of its tensors and of other inputs."""

    module: nn.Module
    function: Callable[[Tensors], Results]
    """Takes the inputs. Meanwhile, the module holds the tensors that are given for it."""
    differentiated: Collection[str] = ()
    """Names the parameters and the inputs whose gradients are wanted."""

    @property
    def tensors(self) -> Tensors:
        """Returns the module's parameters, and the buffers that are saved."""
        saved = self.module.state_dict(keep_vars=True)
        buffers = {name: each for name, each in self.module.named_buffers() if name in saved}
        return dict(self.module.named_parameters()) | buffers

    @contextlib.contextmanager
    def holding(self, given: Tensors) -> Iterator[Tensors]:
        """Lets the module hold the `given` tensors. Yields all of them, as the call sees them."""
        own, seen = self.tensors, {}
        for name, layer in self.module.named_modules(prefix="self"):
            if isinstance(layer, torch.jit.ScriptModule):
                raise untraceable(f"has TorchScript in {name}", "Leave out torch.jit.script.")
        for name, each in given.items():
            learns = name in self.differentiated
            if isinstance(original := own.get(name), nn.Parameter):
                seen[name] = _as_parameter(name, each, original, learns)
            else:
                seen[name] = each.detach().requires_grad_() if learns else each.clone()
        stand_ins = {id(each): seen[name] for name, each in own.items()}
        with (
            python_state.restoring(self.module),
            internals.replaced_tensors(self.module, stand_ins),
            _without_shortcuts(),
        ):
            yield seen

    def forward(self, seen: Tensors) -> tuple[Tensor | None, Any, Tensors]:
        """Returns the function's results, and the buffers as it leaves them."""
        own = self.tensors
        with torch.set_grad_enabled(bool(self.differentiated)):
            objective, rest = self.function({n: t for n, t in seen.items() if n not in own})
        buffers = {n: t for n, t in self.tensors.items() if not isinstance(t, nn.Parameter)}
        return objective, jax.tree.map(_copied, rest), jax.tree.map(_copied, buffers)

    def backward(self, seen: Tensors, objective: Tensor | None, cotangent: Any) -> Tensors:
        """Returns the gradients that are not zero. `cotangent` makes the objective's own."""
        if objective is None or not objective.requires_grad:
            return {}
        # `autograd.grad` would refuse the older kind of activation checkpointing.
        objective.backward(cotangent(objective.detach()))
        found = {name: seen[name].grad for name in self.differentiated}
        return {name: each for name, each in found.items() if each is not None}


def trace(call: Call, inputs: Mapping[str, Any]) -> Lowered:
    """Takes the shapes and types of the inputs. No tensor needs values."""
    own = call.tensors
    layout: list[Any] = []
    kinds = {name: (each.shape, to_torch(each.dtype)) for name, each in inputs.items()}
    kinds |= {name: (each.shape, each.dtype) for name, each in own.items()}
    watcher = Watcher({id(each): name for name, each in own.items()})

    def both_passes(*given: Tensor) -> list[Tensor]:
        def again(with_backward: bool) -> None:
            objective, *_ = call.forward(seen)
            call.backward(seen, objective if with_backward else None, COTANGENT)

        with call.holding(dict(zip(kinds, given, strict=True))) as seen:
            before = python_state.snapshot(call.module)
            functions = FunctionWatcher(watcher.known, (seen[name] for name in inputs))
            with functions, watcher, randomness.Draws(), fusing(watcher.known):
                objective, rest, buffers = call.forward(seen)
                count = len(watcher.operations)
                gradients = call.backward(seen, objective, COTANGENT)
                passes = watcher.operations[:count], watcher.operations[count:]
                if watcher.refusal:
                    raise watcher.refusal
                _refuse_changed_tensors(call, own, seen, watcher)
                _refuse_late_changes(call.tensors, *passes)
                results = _copied(objective), rest, buffers, gradients
                for name in gradients:
                    seen[name].grad = None
                with internals.unrecorded():
                    python_state.refuse_frozen_state(call.module, before, again, watcher, passes)
        leaves, tree = jax.tree.flatten(results)
        layout[:] = tree, [None if isinstance(each, Tensor) else each for each in leaves]
        return [each for each in leaves if isinstance(each, Tensor)]

    with randomness.numbering():
        with internals.fake_mode():
            blanks = [torch.empty(shape, dtype=dtype) for shape, dtype in kinds.values()]
        table = _decompositions()
        try:
            graph = internals.make_graph(both_passes, blanks, table)
        finally:
            watcher.known.make_real()
        # A decomposition can bring mutations of its own, so one pass may not be enough.
        for _ in range(_MOST_PASSES):
            if any(map(_mutates, graph.graph.nodes)):
                functional = torch.func.functionalize(_Replay(graph).run)
                graph = internals.make_graph(functional, blanks, table)
    return Lowered(graph, list(kinds), *layout)


@contextlib.contextmanager
def _without_shortcuts() -> Iterator[None]:
    """Turns off what torch does only for speed or for safety, and that a trace cannot follow.

    Its transformers pack a batch to a shape that varies, and its distributions read values.
    """
    switches = {
        torch.backends.mha.set_fastpath_enabled: torch.backends.mha.get_fastpath_enabled(),
        Distribution.set_default_validate_args: internals.distributions_validate(),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.without_compiling())
        for switch, before in switches.items():
            stack.callback(switch, before)
            switch(False)
        yield


def _as_parameter(name: str, values: Tensor, original: Tensor, learns: bool) -> Tensor:
    if internals.has_accumulation_hooks(original):
        raise untraceable(
            f"has a hook that runs once {name}'s gradient is accumulated", "Use register_hook."
        )
    parameter = nn.Parameter(values, requires_grad=learns)
    for hook in internals.gradient_hooks(original) if learns else ():
        parameter.register_hook(hook)
    return parameter


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _refuse_changed_tensors(call: Call, own: Tensors, seen: Tensors, watcher: Watcher) -> None:
    now = call.tensors
    for name in sorted(own.keys() ^ now.keys()):
        raise untraceable(f"creates or removes {name} as it runs", "Create it in __init__.")
    for name, each in own.items():
        storage = internals.storage_id(seen[name])
        if isinstance(each, nn.Parameter) and (
            now[name] is not seen[name] or storage in watcher.writes
        ):
            raise untraceable(
                f"changes its parameter {name} as it runs",
                "If it is not trained, make it a buffer. To keep it in a range, give `limits`.",
                watcher.writes.get(storage),
            )
        if now[name].shape != each.shape:
            raise untraceable(f"changes the shape of {name}", "Give it its size in __init__.")
        if not torch.can_cast(now[name].dtype, each.dtype):
            what = f"changes the type of {name} from {each.dtype} to {now[name].dtype}"
            raise untraceable(what, "Give it that type in __init__.")


def _refuse_late_changes(
    tensors: Tensors, forward: list[Operation], backward: list[Operation]
) -> None:
    """Refuses a change to a buffer in the backward pass, unless a block is only computed again."""
    names = {internals.storage_id(each): name for name, each in tensors.items()}
    repeated = {(each.operator, each.line) for each in forward}
    for each in backward:
        if (each.operator, each.line) in repeated or each.operator.is_view:
            continue
        for changed in internals.tensors_in((each.written, each.result)):
            if name := names.get(internals.storage_id(changed)):
                what = f"changes {name} in the backward pass"
                raise untraceable(what, "Change buffers in the forward pass.", each.line)


def _decompositions() -> dict[Any, Any]:
    """Returns torch's own rewritings of the operators that the table lacks."""
    return {
        operator: rewrite
        for operator, rewrite in internals.decompositions().items()
        if not lowering_of(operator) and not str(operator).rpartition(".")[0].endswith("_")
    } | primitives.REWRITES


def _mutates(node: fx.Node) -> bool:
    return (
        isinstance(node.target, internals.OpOverload) and internals.schema(node.target).is_mutable
    )


class _Replay(fx.Interpreter):
    """Runs a graph, and passes each node's notes on to the nodes that are recorded for it."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_primitive_view = getattr(target, "namespace", "") == "prims" and target.is_view
        # Functionalisation follows only ATen's own views.
        return (target.impl_aten if is_primitive_view else target)(*args, **kwargs)

    def get_attr(self, *arguments: Any) -> Any:
        # Otherwise functionalisation would not follow what is computed from a constant.
        return torch.ops.aten.lift_fresh_copy.default(super().get_attr(*arguments))

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        annotate(node.meta.get("notes", {}))
        return result
