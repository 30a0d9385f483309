"""What is swapped in for speed gives the values and the gradients of what it replaces."""

import copy

import numpy as np
import pytest


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_in_jax(tuned, plain, *arguments):
    import jax

    def both(function):
        value, pull_back = jax.vjp(function, *arguments)
        return jax.tree.leaves([value, pull_back(normal(*value.shape))])

    for found, expected in zip(*map(both, (tuned, plain)), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_flax_layers(groups):
    from flax import nnx

    from twinstep_jax.norms import GroupNorm
    from twinstep_jax.tuning import speed_up

    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), GroupNorm(6, groups, 1e-3, rngs))
    module.layers[1].scale[...] = normal(6)
    plain, state = nnx.split(module)
    speed_up(module)
    tuned = nnx.graphdef(module)
    assert tuned != plain
    calls = [lambda state, x, graph=each: nnx.merge(graph, state)(x) for each in (tuned, plain)]
    assert_same_in_jax(*calls, state, normal(2, 3, 5, 4))


def test_torch_layers():
    import torch

    from twinstep_lightning.layers import BatchNorm
    from twinstep_lightning.tuning import speed_up

    plain = torch.nn.Sequential(torch.nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), BatchNorm(6))
    plain.channels_last, plain[1].weight.data = True, torch.tensor(normal(6))
    speed_up(tuned := copy.deepcopy(plain), alone=True)

    def results(module):
        y = module(x := torch.tensor(normal(3, 4, 9), requires_grad=True))
        slopes = torch.autograd.grad(y, [x, *module.parameters()], torch.tensor(normal(*y.shape)))
        return y, *slopes, *module.buffers()

    found, expected = results(tuned), results(plain)
    assert found[0].stride() != expected[0].stride()
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
