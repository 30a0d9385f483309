"""Compares a traced call with eager torch, on real weights and the first rows of a real batch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from twinstep import terminal
from twinstep.contracts.data import Batch
from twinstep.contracts.outputs import Carry
from twinstep.errors import UsageError
from twinstep_bridge import dtypes, randomness
from twinstep_bridge.lowering import Lowered
from twinstep_bridge.tracing import Call
from twinstep_bridge.twin import BridgedTwin, Mode, inputs_of

MOST_WEIGHT_BYTES = 2 * 2**30
MOST_ACTIVATION_BYTES = 4 * 2**30
_OF_VALUES, _OF_GRADIENTS = 1e-3, 3e-2
"""Limit the relative differences. Gradients get more room, for a ReLU that rounds the other way."""
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


def check_against_eager(
    twin: BridgedTwin,
    mode: Mode,
    weights: Mapping[str, np.ndarray],
    batch: Batch,
    knobs: Mapping[str, float],
) -> Batch:
    """Raises `UsageError` if they differ in float32. Returns the batch for the next update."""
    mode = replace(mode, autocast=None)
    whole = twin.lowered(mode, _inputs(batch, knobs))
    rows = len(batch["weight"])
    while rows > 2 and whole.nbytes * rows / len(batch["weight"]) > MOST_ACTIVATION_BYTES:
        rows //= 2
    batch = {name: each[:rows] for name, each in batch.items()}
    arrays = {**weights, **_inputs(batch, knobs)}
    lowered = twin.lowered(mode, _inputs(batch, knobs))
    texts = {name: each.tolist() for name, each in batch.items() if each.dtype.kind == "U"}
    expected = check_call(mode.method, twin.torch_call(mode, texts), lowered, arrays, {})
    outputs = expected["output"] if isinstance(expected["output"], dict) else {}
    return batch | {name: each.value for name, each in outputs.items() if isinstance(each, Carry)}


def check_call(
    name: str, call: Call, lowered: Lowered, arrays: Mapping[str, Any], kinds: Mapping[str, Any]
) -> dict[str, Any]:
    """Compares a call with its trace, and returns torch's results. `kinds` has inputs' types."""
    key = jax.random.key(0)
    with jax.default_matmul_precision("highest"):
        ours = jax.jit(_both_passes, static_argnums=0, compiler_options=_QUICK_TO_COMPILE)
        found = ours(lowered, arrays, key)
    expected = _eagerly(call, arrays, kinds, key)
    _compare(name, expected, jax.tree.map(np.asarray, found))
    return expected


def _inputs(batch: Batch, knobs: Mapping[str, float]) -> dict[str, np.ndarray]:
    columns = {
        name: np.zeros((len(each), 0), np.float32)
        if each.dtype.kind == "U"
        else each.astype(jax.dtypes.canonicalize_dtype(each.dtype))
        for name, each in batch.items()
    }
    return inputs_of(columns, {name: np.array(each, np.float32) for name, each in knobs.items()})


def _both_passes(lowered: Lowered, arrays: Any, key: jax.Array) -> dict[str, Any]:
    def objective(learning: Any) -> Any:
        loss, *rest = lowered(arrays | learning, key)
        return jnp.zeros(()) if loss is None else loss.sum(), rest

    learning = {name: arrays[name] for name in lowered.differentiated}
    gradients, (outputs, buffers) = jax.grad(objective, has_aux=True)(learning)
    return {"output": outputs, "buffer": buffers, "gradient": gradients}


def _eagerly(
    call: Call, arrays: Mapping[str, Any], kinds: Mapping[str, Any], key: jax.Array
) -> dict[str, Any]:
    kinds = {**kinds, **{name: each.dtype for name, each in call.tensors.items()}}
    given = {name: dtypes.as_tensor(each, kinds.get(name)) for name, each in arrays.items()}
    with call.holding(given) as seen, randomness.as_in_jax(key):
        loss, outputs, buffers = call.forward(seen)
        gradients = call.backward(seen, loss, torch.ones_like)
    found = {"output": outputs, "buffer": buffers, "gradient": gradients}
    return jax.tree.map(lambda e: dtypes.as_array(e) if isinstance(e, torch.Tensor) else e, found)


def _compare(method: str, expected: dict[str, Any], found: dict[str, Any]) -> None:
    gradients = expected["gradient"].values()
    # A gradient that is zero but for rounding, as a bias's before a norm, is no measure of itself.
    floor = 1e-3 * math.sqrt(sum(_norm(each) ** 2 for each in gradients))
    gaps = [
        *_gaps("output", expected, found, _OF_VALUES, lambda a: 1e-3 * math.sqrt(a.size)),
        *_gaps("buffer", expected, found, _OF_VALUES, lambda a: 1e-3 * math.sqrt(a.size)),
        *_gaps("gradient", expected, found, _OF_GRADIENTS, lambda _: floor + 1e-12),
    ]
    listed = "".join(
        f"\n  {name} differs by {gap:.2g}, relative to its size" for name, gap in gaps[:6]
    )
    subject = f"The traced {method} differs from eager torch:{listed}\n"
    # A metric such as an accuracy can jump at a near tie.
    if any(not name.startswith("output") or name.split()[1] == "loss" for name, _ in gaps):
        raise UsageError(
            f"{subject}The usual causes are Python values that change between calls, whole numbers "
            "beyond 32 bits, float64, and a lowering of your own. Use backend=lightning, or to go "
            "on all the same, backend.check_bridge=false. See docs/bridge.md."
        )
    if gaps:
        terminal.warn(
            f"{subject}Unless that is a near tie, as in an argmax, use backend=lightning."
        )


def _gaps(
    kind: str, expected: Any, found: Any, limit: float, floor: Callable[[np.ndarray], float]
) -> Iterator[tuple[str, float]]:
    theirs, ours = (
        {
            jax.tree_util.keystr(path, simple=True, separator=" "): np.asarray(each)
            for path, each in pairs
        }
        for pairs in (jax.tree.leaves_with_path(each[kind]) for each in (expected, found))
    )
    for name in theirs | ours:
        one, other = theirs.get(name, np.zeros(())), ours.get(name, np.zeros(()))
        if name in theirs and name in ours and one.shape != other.shape:
            yield f"{kind} {name}", math.inf
            continue
        # What torch makes of a step that is not finite is left to the rule for such steps.
        finite = np.isfinite(one := one.astype(np.float64))
        distance = np.linalg.norm(np.where(finite, one, 0) - np.where(finite, other, 0))
        gap = float(distance) / max(_norm(one), floor(one), 1e-30)
        if not gap <= limit and (kind == "output" or finite.all()):
            yield f"{kind} {name or 'itself'}", gap


def _norm(array: np.ndarray) -> float:
    values = np.asarray(array, np.float64)
    return float(np.linalg.norm(values[np.isfinite(values)]))
