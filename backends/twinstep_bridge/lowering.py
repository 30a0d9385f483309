"""Runs a traced graph in JAX, as a function whose gradient is the graph's own backward pass."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, fx

from twinstep_bridge import checks, dtypes, internals, randomness
from twinstep_bridge.lines import Line, Untraceable, called_from, untraceable
from twinstep_bridge.registry import keywords_of, lowering_of

Arrays = dict[str, jax.Array]
Values = dict[fx.Node, Any]

torch.library.define("twinstep::cotangent", "(Tensor objective) -> Tensor")
COTANGENT = torch.ops.twinstep.cotangent.default
"""Stands for the gradient at the objective, and so marks where the backward pass begins."""
torch.library.register_fake(COTANGENT, lambda objective: torch.empty_like(objective))

_OUR_OWN = (operator.getitem, COTANGENT, randomness.DRAW)
_WITHOUT_EFFECT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")


class Lowered:
    """Maps arrays by name to a call's objective, its other results and its buffers."""

    def __init__(self, graph: fx.GraphModule, names: list[str], tree: Any, leaves: list[Any]):
        """`leaves` has the results that are constants, and None for each output of the graph."""
        self._graph, nodes = graph, list(graph.graph.nodes)
        self._inputs = dict(zip(names, graph.graph.find_nodes(op="placeholder"), strict=True))
        outputs = iter(nodes[-1].args[0])
        *self._results, self._gradients = jax.tree.unflatten(
            tree, [next(outputs) if each is None else each for each in leaves]
        )
        self._seed: Any = next((each for each in nodes if each.target is COTANGENT), None)
        assertions = [each for each in nodes if each.target in internals.ASSERTIONS]
        for_results = _ancestors(self._nodes_in(self._results))
        for_gradients = _ancestors([*self._gradients.values(), *assertions])
        early = set(nodes[: nodes.index(self._seed)] if self._seed else nodes)
        first = for_results | (for_gradients & early)
        self._forward = [each for each in nodes if each in first]
        self._backward = (
            [each for each in nodes if each in for_gradients - first] if self._seed else []
        )
        read = [each for node in self._backward for each in node.all_input_nodes]
        self._kept = [n for n in dict.fromkeys([*read, *self._gradients.values()]) if n in first]
        _refuse_missing([*self._forward, *self._backward])

    @property
    def differentiated(self) -> list[str]:
        """Names the arrays whose gradient is not zero."""
        return list(self._gradients)

    @property
    def nbytes(self) -> int:
        """Estimates a call's memory: what is kept for the gradient, and a few passing values."""
        made = [each for each in self._forward if each.op == "call_function"]
        sizes = {
            each: _size_of(each) for each in made if not getattr(each.target, "is_view", False)
        }
        return sum(sizes.get(each, 0) for each in self._kept) + 4 * max(sizes.values(), default=0)

    def __call__(self, arrays: Mapping[str, Any], key: jax.Array) -> tuple[Any, Any, Arrays]:
        def forward(learning: Arrays, others: Arrays, key: jax.Array) -> Any:
            given = learning | others
            values = {node: given[name] for name, node in self._inputs.items()}
            with checks.collecting() as conditions:
                self._run(self._forward, values, key)
            own, buffers = (
                [values[each] for each in self._nodes_in(part)]
                for part in (self._results[:-1], self._results[-1])
            )
            results = checks.spoilt_unless(conditions, own) + buffers
            return results, ([values[each] for each in self._kept], key)

        def backward(residuals: Any, cotangents: list[Any]) -> Any:
            kept, key = residuals
            values = dict(zip(self._kept, kept, strict=True)) | {self._seed: cotangents[0]}
            with checks.collecting() as conditions:
                self._run(self._backward, values, key)
            gradients = {name: values[node] for name, node in self._gradients.items()}
            return checks.spoilt_unless(conditions, gradients), None, None

        def primal(*arguments: Any) -> Any:
            return forward(*arguments)[0]

        learning = {name: arrays[name] for name in self._gradients}
        others = {name: arrays[name] for name in self._inputs if name not in learning}
        if learning:
            function = jax.custom_vjp(primal)
            function.defvjp(forward, backward)
            objective, *rest = function(learning, jax.lax.stop_gradient(others), key)
            found = iter([objective, *jax.lax.stop_gradient(rest)])
        else:
            found = iter(primal({}, jax.lax.stop_gradient(others), key))
        filled = jax.tree.map(lambda e: next(found) if isinstance(e, fx.Node) else e, self._results)
        return tuple(filled)

    @staticmethod
    def _nodes_in(tree: Any) -> list[fx.Node]:
        return [each for each in jax.tree.leaves(tree) if isinstance(each, fx.Node)]

    def _run(self, nodes: Sequence[fx.Node], values: Values, key: jax.Array) -> None:
        kept, latest = set(values) - {self._seed}, values.get(self._seed)
        for node in (each for each in nodes if each not in values):
            if not node.meta.get("notes", {}).get("recomputed"):
                values[node] = self._value_of(node, values, key)
                is_gradient = not kept.issuperset(node.all_input_nodes)
                latest = values[node] if is_gradient and _is_float(values[node]) else latest
                continue
            # Unless its inputs wait for the gradient, XLA takes this for the forward pass's twin.
            inputs = {each: values[each] for each in node.all_input_nodes}
            waiting = [each for each in inputs if each in self._kept and latest is not None]
            held, _ = jax.lax.optimization_barrier(([inputs[each] for each in waiting], latest))
            values[node] = self._value_of(node, inputs | dict(zip(waiting, held, strict=True)), key)
            kept.add(node)

    def _value_of(self, node: fx.Node, values: Values, key: jax.Array) -> Any:
        if node.op == "get_attr":
            return _constant(getattr(self._graph, str(node.target)), _line(next(iter(node.users))))
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is randomness.DRAW:
            return randomness.drawn(key, args[0].shape, *args[1:])
        out = internals.map_tensors(dtypes.abstract, node.meta.get("val"))
        kwargs = fx.node.map_arg(node.kwargs, values.__getitem__)
        try:
            result = called_from(_line(node))(_lowered, node, args, kwargs, out)
        except (NotImplementedError, OverflowError) as error:
            raise untraceable(
                f"calls {node.target} in a way that has no lowering ({str(error).rstrip('.')})",
                "Add one with twinstep_bridge.register.",
                _line(node),
            ) from None
        return _conformed(node, result, out)


def _lowered(node: fx.Node, args: Any, kwargs: Any, out: Any) -> Any:
    """Calls an operator's lowering with the arguments that `register` promises."""
    lowering: Any = lowering_of(node.target)
    wanted, positional, named = keywords_of(lowering), [], {}
    ignored = *_WITHOUT_EFFECT, *["dtype"] * ("out" in wanted)
    for number, argument in enumerate(internals.schema(node.target).arguments):
        name, default = argument.name, argument.default_value
        value = args[number] if number < len(args) else kwargs.get(name, default)
        value = dtypes.to_jax(value) if isinstance(value, torch.dtype) else value
        if not argument.kwarg_only:
            positional.append(value)
        elif name in wanted:
            named[name] = value
        elif name in kwargs and value != default and name not in ignored:
            raise NotImplementedError(f"{name}={value}")
    extras = {name: each for name, each in {"out": out, "node": node}.items() if name in wanted}
    return lowering(*positional, **named | extras)


def _conformed(node: fx.Node, result: Any, out: Any) -> Any:
    """Gives a result the types that torch's has, and checks its shapes."""
    if isinstance(out, list | tuple):
        return [_conformed(node, *pair) for pair in zip(result, out, strict=True)]
    if out is None or not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        return result
    if jnp.shape(result) != out.shape:
        raise Untraceable(
            f"The lowering of {node.target} gives the shape {jnp.shape(result)}, and torch gives "
            f"{out.shape}, at {_line(node)}"
        )
    is_exact = isinstance(result, jax.Array) and result.dtype == out.dtype and not result.weak_type
    return result if is_exact else jax.lax.convert_element_type(cast(Any, result), out.dtype)


def _constant(tensor: Tensor, line: Line | None) -> jax.Array:
    with internals.plain_tensors():
        values = dtypes.as_array(tensor)
    narrowed = values.astype(dtypes.to_jax(tensor.dtype))
    if values.dtype.kind in "iu" and (lost := narrowed != values).any():
        what = f"uses the number {values[lost].flat[0]}, and JAX has 32-bit integers"
        raise untraceable(what, "Use numbers below 2³¹.", line)
    return jnp.asarray(narrowed)


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _refuse_missing(nodes: Iterable[fx.Node]) -> None:
    missing: dict[Any, Line | None] = {}
    for node in nodes:
        if node.op == "call_function" and not (node.target in _OUR_OWN or lowering_of(node.target)):
            missing.setdefault(_as_called(node), _line(node))
    if missing:
        listed = "".join(f"\n  torch.ops.{each}, at {line}" for each, line in missing.items())
        raise Untraceable(
            f"backend=jax has no lowering for {len(missing)} of the model's operators:{listed}\n"
            "Add them with twinstep_bridge.register, as docs/bridge.md shows, or use "
            "backend=lightning."
        )


def _as_called(node: fx.Node) -> Any:
    """Returns the operator that the model called, if torch has rewritten it as a primitive."""
    called = node.meta.get("notes", {}).get("operator")
    is_primitive = getattr(node.target, "namespace", "") == "prims"
    return (
        called
        if is_primitive and called and not internals.schema(called).is_mutable
        else node.target
    )


def _line(node: fx.Node) -> Line | None:
    return node.meta.get("notes", {}).get("line")


def _size_of(node: fx.Node) -> int:
    return sum(t.numel() * t.itemsize for t in internals.tensors_in(node.meta.get("val")))


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
