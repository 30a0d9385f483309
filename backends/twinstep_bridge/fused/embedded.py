"""Embeds a JAX function in a trace, as one operator for each pass.

The first operator also returns a token. Its value in JAX is the function's pullback, which the
second operator calls. So JAX decides what the backward pass keeps, and nothing is computed twice.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from twinstep_bridge import dtypes
from twinstep_bridge.registry import register

Function = Callable[..., Sequence[Array]]
"""Is a frozen dataclass of settings, which maps arrays to arrays."""

_FUNCTIONS: dict[str, Any] = {}

torch.library.define("twinstep::call", "(str function, Tensor[] inputs, bool[] wanted) -> Tensor[]")
torch.library.define(
    "twinstep::pull_back", "(Tensor token, Tensor[] slopes, Tensor[] like) -> Tensor[]"
)
CALL, PULL_BACK = torch.ops.twinstep.call.default, torch.ops.twinstep.pull_back.default


def embedded(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Calls a function on traced tensors."""
    # Layers with the same settings and shapes then share one trace in JAX.
    _FUNCTIONS.setdefault(repr(function), jax.jit(function))
    wanted = tuple(each.requires_grad and torch.is_grad_enabled() for each in inputs)
    return _Embedded.apply(function, wanted, *inputs)


class _Embedded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, wanted: Any, *inputs: Tensor) -> Any:
        token, *results = CALL(repr(function), inputs, wanted)
        ctx.function, ctx.wanted = function, wanted
        ctx.save_for_backward(token, *inputs)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        token, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will be differentiated, as in a penalty on it.
            found = iter(embedded(_Gradient(ctx.function, ctx.wanted), *inputs, *slopes))
        else:
            # Blanks give the shapes, and keep no input alive.
            blanks = [torch.empty(each.shape, dtype=each.dtype) for each in inputs]
            found = iter(PULL_BACK(token, slopes, list(itertools.compress(blanks, ctx.wanted))))
        return None, None, *(next(found) if each else None for each in ctx.wanted)


@dataclass(frozen=True)
class _Gradient:
    function: Function
    wanted: tuple[bool, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        inputs, slopes = arrays[: len(self.wanted)], arrays[len(self.wanted) :]
        return _pull_back(_call(repr(self.function), inputs, self.wanted)[0], slopes, None)


@torch.library.register_fake(CALL)
def _results(function: str, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    results = _FUNCTIONS[function].eval_shape(*map(dtypes.abstract, inputs))
    is_double = inputs[0].dtype == torch.float64
    return [inputs[0].new_empty(())] + [
        torch.empty(each.shape, dtype=torch.float64 if is_double else dtypes.to_torch(each.dtype))
        for each in results
    ]


@torch.library.register_fake(PULL_BACK)
def _gradients(token: Tensor, slopes: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(each) for each in like]


@register(CALL)
def _call(function: str, inputs: Sequence[Array], wanted: Sequence[bool]) -> list[Any]:
    def of_wanted(*learning: Array) -> list[Array]:
        given = iter(learning)
        every = (next(given) if w else each for each, w in zip(inputs, wanted, strict=True))
        return list(_FUNCTIONS[function](*every))

    results, pullback = jax.vjp(of_wanted, *itertools.compress(inputs, wanted))
    return [pullback, *results]


@register(PULL_BACK)
def _pull_back(pullback: Any, slopes: Sequence[Array], _: Any) -> Sequence[Array]:
    return pullback(list(slopes))
