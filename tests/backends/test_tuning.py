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


def test_initialisers_that_are_alike_compile_once_and_keep_their_values(caplog):
    import jax

    from twinstep_jax.initialising import initialised

    def draw(seed, layers):
        keys = [jax.random.fold_in(jax.random.key(seed), n) for n in range(layers)]
        drawn = {f"w{n}": jax.random.normal(key, (3, 2)) * 0.5 for n, key in enumerate(keys)}
        wider = jax.random.normal(keys[0], (3, 2)) * 2.0
        return drawn | {"wider": wider, "table": drawn["w1"] + normal(2), "seed": seed, "one": 1.0}

    def compilations(layers):
        caplog.clear()
        expected = jax.jit(draw, static_argnums=1)(np.uint32(7), layers)
        with jax.log_compiles():
            found = initialised(lambda seed: draw(seed, layers), 7, dict.fromkeys(expected))
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, 1e-6)
        return caplog.text.count("Compiling jit(eval_jaxpr)")

    assert compilations(2) == compilations(6) == 5


def test_initialisers_with_side_effects_run_whole_and_once():
    import jax
    from jax.experimental import io_callback

    from twinstep_jax.initialising import initialised

    def draw(seed):
        written = jax.new_ref(jax.numpy.zeros(2))
        written[1] = 5.0
        read = io_callback(lambda: np.float32(next(numbers)), jax.ShapeDtypeStruct((), np.float32))
        return {"written": written[...], "read": read, "doubled": 2 * read, "unwanted": seed}

    numbers = iter([3, 4])
    found = initialised(draw, 0, dict.fromkeys(["written", "read", "doubled"]))
    assert jax.tree.map(lambda a: a.tolist(), found) == {"written": [0, 5], "read": 3, "doubled": 6}


def test_products_through_onednn():
    import torch

    from twinstep_lightning.products import use_onednn

    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    use_onednn()
    a, b, bias = (torch.tensor(normal(*shape)) for shape in ((512, 160), (160, 32), (32,)))
    turned, gappy = a.T.contiguous().T, b.repeat_interleave(2, 1)[:, ::2]
    quick = [
        lambda a, b, bias: a @ b,
        lambda a, b, bias: turned.to(a) @ gappy.to(b),
        lambda a, b, bias: b.T @ a.T,
        lambda a, b, bias: a[:1].expand_as(a) @ b,
        lambda a, b, bias: torch.addmm(bias, a, b),
        lambda a, b, bias: torch.addmm(bias[:1].expand(32), turned.to(a), b),
        lambda a, b, bias: torch.addmm(bias, a, b, out=a.new_empty(512, 32)),
    ]
    stock = [
        lambda a, b, bias: a[:8] @ b,
        lambda a, b, bias: torch.addmm(bias, a, b, beta=0.5, alpha=2),
        lambda a, b, bias: torch.addmm(a[:, :32], a, b),
        lambda a, b, bias: torch.mm(a, b, out=a.new_empty(0)),
    ]
    for product in quick + stock:
        with torch.profiler.profile() as profile:
            found = product(a, b, bias)
        assert any("mkldnn" in each.name for each in profile.events()) == (product in quick)
        assert found.is_contiguous()
        expected = product(a.double(), b.double(), bias.double())
        np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        a @ a


def test_products_stay_out_of_the_compiler_and_heed_torchs_switch(monkeypatch):
    import torch

    from twinstep_lightning.products import use_onednn

    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    use_onednn()
    a, graphs = torch.tensor(normal(128, 128)), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def with_a_break_in_a_loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = x @ a
        return x

    assert torch.equal(with_a_break_in_a_loop(a), a @ a @ a)
    assert "mkldnn" not in "".join(graphs)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.profiler.profile() as profile:
        a @ a
    assert not any("mkldnn" in each.name for each in profile.events())
