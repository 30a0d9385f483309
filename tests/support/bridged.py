"""Runs a torch function eagerly and through the bridge, with the same draws."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from twinstep_bridge import dtypes, randomness
from twinstep_bridge.tracing import Call, trace


def both_ways(function, *tensors, module=None, gradients=True, jit=True):
    """Returns `(result, gradients, buffers)` as torch computes them, and as JAX does.

    The function returns a tensor or a tuple of them. The first is differentiated, if it can be,
    with respect to the module's parameters and the inputs that are floats.
    """
    module = module or torch.nn.Module()
    inputs = {f"input {number}": each for number, each in enumerate(tensors)}
    floats = [name for name, each in inputs.items() if each.is_floating_point()]
    learning = [name for name, each in module.named_parameters() if each.requires_grad]

    def results(seen):
        found = function(*(seen[name] for name in inputs))
        found = list(found) if isinstance(found, tuple | list) else [found]
        return found[0] if found[0].is_floating_point() else None, found

    def weights(like):
        return np.cos(np.arange(np.prod(like.shape), dtype=np.float32)).reshape(like.shape)

    call, key = Call(module, results, (floats + learning) * gradients), jax.random.key(0)
    given = {name: each.detach().clone() for name, each in (inputs | call.tensors).items()}
    arrays = {name: jnp.array(dtypes.as_array(each)) for name, each in given.items()}
    lowered = trace(call, inputs)
    with call.holding(given) as seen, randomness.as_in_jax(key):
        objective, found, buffers = call.forward(seen)
        slopes = call.backward(seen, objective, lambda y: torch.tensor(weights(y)).to(y.dtype))

    def in_jax(arrays):
        def objective(own):
            value, *rest = lowered(arrays | own, key)
            return 0.0 if value is None else (value * weights(value)).sum(), rest

        slopes, (found, buffers) = jax.grad(objective, has_aux=True)(
            {name: arrays[name] for name in lowered.differentiated}
        )
        return found, slopes, buffers

    theirs = jax.tree.map(dtypes.as_array, (found, slopes, buffers))
    return theirs, jax.tree.map(np.asarray, (jax.jit(in_jax) if jit else in_jax)(arrays))


def assert_agrees(function, *tensors, tolerance=1e-5, **options):
    theirs, ours = both_ways(function, *tensors, **options)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, expected), found in zip(
        jax.tree.leaves_with_path(theirs), jax.tree.leaves(ours), strict=True
    ):
        assert found.dtype == jax.dtypes.canonicalize_dtype(expected.dtype), path
        assert found.shape == expected.shape, path
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        expected, found = expected.astype(wide), found.astype(wide)
        scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, err_msg=str(path))
