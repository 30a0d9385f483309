"""Computes `nn.LSTM`, `nn.GRU` and `nn.RNN` as scans, whose traces do not grow with the length."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.nn import sigmoid
from torch import Tensor

from twinstep_bridge import dtypes
from twinstep_bridge.fused.embedded import embedded
from twinstep_bridge.lines import untraceable

State = list[Array]


def _lstm(of_input: Array, of_state: Array, state: State) -> State:
    write, keep, news, read = jnp.split(of_input + of_state, 4, -1)
    cell = sigmoid(keep) * state[1] + sigmoid(write) * jnp.tanh(news)
    return [sigmoid(read) * jnp.tanh(cell), cell]


def _gru(of_input: Array, of_state: Array, state: State) -> State:
    x, h = jnp.split(of_input, 3, -1), jnp.split(of_state, 3, -1)
    reset, keep = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    news = jnp.tanh(x[2] + reset * h[2])
    return [news + keep * (state[0] - news)]


_CELLS: dict[str, Callable[[Array, Array, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_state, _: [jnp.tanh(of_input + of_state)],
    "rnn_relu": lambda of_input, of_state, _: [jax.nn.relu(of_input + of_state)],
}


@dataclass(frozen=True)
class Scan:
    """Runs one layer in one direction. Whatever the type of its products, its state is float32."""

    cell: str
    reverse: bool
    has_biases: bool
    products: torch.dtype

    def __call__(self, x: Array, *rest: Array) -> list[Array]:
        """Takes the inputs, with time first, the state, and the weights in torch's order."""
        count = 1 + (self.cell == "lstm")
        start = [each.astype(jnp.float32) for each in rest[:count]]
        w_input, w_state, *others = (each.astype(jnp.float32) for each in rest[count:])
        b_input, b_state, *projection = others if self.has_biases else [*jnp.zeros(2), *others]

        def step(state: State, of_input: Array) -> tuple[State, Array]:
            state = _CELLS[self.cell](of_input, self._linear(state[0], w_state) + b_state, state)
            if projection:
                state[0] = self._linear(state[0], *projection)
            return state, state[0]

        of_inputs = self._linear(x, w_input) + b_input
        last, outputs = jax.lax.scan(step, start, of_inputs, reverse=self.reverse)
        # Under autocast, torch's GRU alone keeps its input's type.
        dtype = x.dtype if self.cell == "gru" else dtypes.to_jax(self.products)
        return [each.astype(dtype) for each in (outputs, *last)]

    def _linear(self, x: Array, weight: Any) -> Array:
        x, weight = (each.astype(dtypes.to_jax(self.products)) for each in (x, weight))
        return jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)


def _layers(
    cell: str,
    x: Tensor,
    start: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    starts, directions = [start] if isinstance(start, Tensor) else start, 1 + bidirectional
    is_cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    products = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
    x, count, ends = x.transpose(0, 1) if batch_first else x, len(weights) // len(starts[0]), []
    for layer in range(depth):
        x, outputs = torch.dropout(x, dropout, training) if layer else x, []
        for at in range(layer * directions, (layer + 1) * directions):
            scan = Scan(cell, at % directions == 1, has_biases, products)
            own = *(each[at] for each in starts), *weights[at * count : (at + 1) * count]
            output, *end = embedded(scan, x, *own)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _refuse_packing(*_: Any) -> None:
    raise untraceable(
        "packs sequences, whose shape then depends on their lengths",
        "Give the layer the padded batch, and take each example's output at its last real step. "
        "For a backward direction, run a second layer on each example reversed within its length.",
    )


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{f"{cell}.input": functools.partial(_layers, cell) for cell in _CELLS},
    **{f"{cell}.data": _refuse_packing for cell in _CELLS},
    "_pack_padded_sequence": _refuse_packing,
}
