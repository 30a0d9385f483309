"""Both backends' attention equals a dense computation, and holds no queries × keys array."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

from commands import CHECKOUT
from twinstep import UsageError

LONG = 301  # The last block is a partial one on both backends.
SIZES = [5, pytest.param(LONG, marks=pytest.mark.system)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def masks(n):
    """Options of `attend` for three examples. The last example has no keys where they count."""
    lengths = np.array([n, n // 2, 0], np.int32)
    segments = np.random.default_rng(0).integers(3, size=(3, n), dtype=np.int32)
    return {
        "none": {"scale": 0.7},
        "causal": {"causal": True},
        "padding": {"key_lengths": lengths},
        "segments": {"segments": segments},
        "all": {"causal": True, "key_lengths": lengths, "segments": segments},
    }


def dense(q, k, v, slope, causal=False, key_lengths=None, segments=None, lengths=None, scale=None):
    """The output, and the gradients of q, k and v, from a whole mask and in float64."""
    q, k, v, slope = (each.astype(float).swapaxes(1, 2) for each in (q, k, v, slope))
    allowed = np.ones((len(q), 1, q.shape[2], k.shape[2]), bool)
    if causal:
        allowed &= np.tri(q.shape[2], dtype=bool)
    if key_lengths is not None:
        allowed &= np.arange(k.shape[2]) < key_lengths[:, None, None, None]
    if segments is not None:
        allowed &= segments[:, None, :, None] == segments[:, None, None]
    if lengths:
        groups = np.repeat(np.arange(len(lengths)), lengths)
        allowed &= groups[:, None] >= groups
    scale = scale or q.shape[3] ** -0.5
    weights = np.exp(scale * q @ k.mT) * allowed
    weights /= weights.sum(-1, keepdims=True).clip(1e-300)
    mixed = weights @ v
    scores = scale * weights * (slope @ v.mT - (slope * mixed).sum(-1, keepdims=True))
    return [each.swapaxes(1, 2) for each in (mixed, scores @ k, scores.mT @ q, weights.mT @ slope)]


def named_in(module, options):
    return module.attend_block_causal if "lengths" in options else module.attend


def jax_passes(dtype="float32", rate=0.0, **options):
    import jax
    from flax import nnx

    from twinstep_jax import attention

    def function(q, k, v):
        noise = {"dropout": nnx.Dropout(rate, rngs=nnx.Rngs(0))} if rate else {}
        return named_in(attention, options)(q, k, v, **options, **noise)

    @jax.jit
    def both(q, k, v, slope):
        mixed, pull_back = jax.vjp(function, *(each.astype(dtype) for each in (q, k, v)))
        assert mixed.dtype == dtype
        return mixed, *pull_back(slope.astype(dtype))

    return both


def computed(backend, q, k, v, slope, dtype="float32", rate=0.0, **options):
    """What `dense` returns, from a backend."""
    if backend == "jax":
        found = jax_passes(dtype, rate, **options)(q, k, v, slope)
        return [np.asarray(each, np.float32) for each in found]
    import torch

    from twinstep_lightning import attention

    torch.manual_seed(0)
    *inputs, slope = (
        torch.tensor(each, dtype=getattr(torch, dtype), requires_grad=True)
        for each in (q, k, v, slope)
    )
    options = {n: torch.tensor(a) if isinstance(a, np.ndarray) else a for n, a in options.items()}
    noise = {"dropout": torch.nn.Dropout(rate)} if rate else {}
    mixed = named_in(attention, options)(*inputs, **options, **noise)
    assert mixed.dtype == slope.dtype
    found = mixed, *torch.autograd.grad(mixed, inputs, slope)
    return [each.detach().float().cpu().numpy() for each in found]


def assert_near(found, expected, tolerance):
    for each, right in zip(found, expected, strict=True):
        atol = tolerance * np.abs(right).max()
        np.testing.assert_allclose(np.asarray(each, float), right, atol=atol)


def assert_dense(backend, arrays, tolerance=1e-5, dtype="float32", **options):
    assert_near(computed(backend, *arrays, dtype, **options), dense(*arrays, **options), tolerance)


@pytest.mark.parametrize("mask", masks(1))
@pytest.mark.parametrize("n", SIZES)
def test_each_mask_gives_the_dense_values_and_gradients(backend, n, mask):
    assert_dense(backend, normal(4, 3, n, 2, 8), **masks(n)[mask])


@pytest.mark.parametrize(
    "lengths", [(1, 4, 2), pytest.param((1, 4, 0, 200, 60, LONG), marks=pytest.mark.system)]
)
def test_groups_attend_to_themselves_and_to_earlier_ones(backend, lengths):
    assert_dense(backend, normal(4, 2, sum(lengths), 2, 8), lengths=lengths, scale=0.5)


@pytest.mark.system
@pytest.mark.parametrize(("queries", "keys"), [(LONG, 400), (3, 30_000)])
def test_queries_keys_and_values_may_differ_in_size(backend, queries, keys):
    shapes = (queries, 2, 8), (keys, 2, 8), (keys, 2, 4), (queries, 2, 4)
    arrays = [normal(3, *shape) for shape in shapes]
    assert_dense(backend, arrays, **masks(keys)["padding"])


@pytest.mark.system
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mask", ["padding", "all"])
def test_sixteen_bits_cost_only_their_rounding(backend, dtype, mask):
    tolerance = {"bfloat16": 2e-2, "float16": 3e-3}[dtype]
    assert_dense(backend, normal(4, 3, LONG, 2, 8), tolerance, dtype, **masks(LONG)[mask])


@pytest.mark.parametrize("n", [64, pytest.param(LONG, marks=pytest.mark.system)])
def test_dropout_has_one_mask_for_the_batch_the_heads_and_both_passes(backend, n):
    # With equal scores and the identity as values, the output shows the mask.
    zeros, slope = np.zeros((2, n, 2, n), np.float32), normal(2, n, 2, n)
    values = zeros + np.eye(n, dtype=np.float32)[:, None]
    padding = np.array([n, n], np.int32)
    mixed, _, _, dv = computed(backend, zeros, zeros, values, slope, rate=0.25, key_lengths=padding)
    kept = mixed[0, :, 0] > 0
    np.testing.assert_allclose(mixed, zeros + kept[:, None] / (0.75 * n), rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.03)
    assert len(np.unique(kept, axis=0)) == n, "Blocks of queries share their masks."
    np.testing.assert_allclose(dv, np.einsum("bihj,bihd->bjhd", mixed, slope), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"causal": True}, "causal=True needs as many queries as keys, and has 3 and 4"),
        ({"segments": np.zeros((1, 4))}, "segments needs as many queries as keys"),
        ({"lengths": (1, 2)}, "add up to 3, but there are 3 queries and 4 keys"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(backend, options, cause):
    q, k = normal(1, 3, 1, 8), normal(1, 4, 1, 8)
    with pytest.raises(UsageError, match=cause):
        computed(backend, q, k, k, q, **options)


@pytest.mark.system
@pytest.mark.parametrize("mask", [*masks(1), "dropout", "groups"])
def test_neither_pass_makes_an_array_of_queries_by_keys(backend, mask):
    n = 1000
    options = masks(n) | {"dropout": {"rate": 0.1}, "groups": {"lengths": (100, 900)}}
    arrays = normal(4, 3, n, 1, 8)
    if backend == "jax":
        program = jax_passes(**options[mask]).lower(*arrays).as_text()
        shapes = [map(int, each.split("x")) for each in re.findall(r"<(\d+(?:x\d+)*)x", program)]
    else:
        from twinstep_lightning.internals import OperatorWatcher

        class Watcher(OperatorWatcher):
            def saw(self, operator, args, kwargs, result, tensors):
                shapes.extend(each.shape for each in tensors)

        shapes = []
        with Watcher():
            computed(backend, *arrays, **options[mask])
    assert max(sum(size >= 900 for size in shape) for shape in shapes) == 1


def in_a_new_process(check, *arguments):
    """Calls a function of this file where JAX and torch have not yet chosen their devices."""
    program = f"import runpy; runpy.run_path({__file__!r})[{check.__name__!r}](*{arguments!r})"
    subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT / "tests/support", check=True)


def check_on_three_devices(kernel):
    import jax

    import pretended_cudnn

    jax.config.update("jax_num_cpu_devices", 3)
    if kernel == "cudnn":
        pretended_cudnn.run_on_cpu()
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch"))
    arrays, own = normal(4, 3, LONG, 3, 8), masks(LONG)
    split = jax.device_put(list(arrays), rows)
    cases = [own["causal"], own["padding"], {"lengths": (1, 20, LONG - 21)}]
    for options in cases + [own["all"] | {"rate": 0.1}] * (kernel == "blockwise"):
        program = jax_passes("bfloat16", **options).lower(*split).compile()
        text = program.as_text()
        assert (" while(" in text) == (kernel == "blockwise")
        assert not re.findall("all-gather|all-reduce|all-to-all|collective-permute", text), options
        if "rate" not in options:
            assert_near(program(*split), dense(*arrays, **options), 2e-2)


@pytest.mark.system
@pytest.mark.parametrize("kernel", ["blockwise", "cudnn"])
def test_a_batch_that_is_split_over_devices_is_right_and_sends_nothing(kernel):
    in_a_new_process(check_on_three_devices, kernel)


@pytest.fixture
def pretended_gpu(monkeypatch):
    import pretended_cudnn

    pretended_cudnn.pretend_gpu(monkeypatch.setattr)


def lowered_for_cuda(dtype="bfloat16", channels=64, **options):
    traced = jax_passes(dtype, **options).trace(*normal(4, 3, LONG, 2, channels))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.system
@pytest.mark.parametrize("mask", ["none", "causal", "padding"])
def test_a_gpu_gets_cudnns_kernel_and_a_cpu_beside_it_does_not(pretended_gpu, mask):
    program = lowered_for_cuda(**masks(LONG)[mask])
    assert "__cudnn$fmhaSoftmax(" in program and "__cudnn$fmhaSoftmaxBackward(" in program
    assert "stablehlo.while" not in program
    assert_dense("jax", normal(4, 3, LONG, 2, 8), 2e-2, "bfloat16", **masks(LONG)[mask])


@pytest.mark.system
@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, {"channels": 12}, {"channels": 256}, masks(LONG)["segments"]]
)
def test_what_cudnn_would_refuse_is_taken_in_blocks(pretended_gpu, options):
    program = lowered_for_cuda(**options)
    assert "stablehlo.while" in program and "cudnn" not in program


@pytest.mark.system
def test_a_machine_without_a_gpu_can_lower_for_cuda():
    assert "stablehlo.while" in lowered_for_cuda()


@pytest.mark.system
@pytest.mark.gpu
def test_a_gpus_kernels_give_the_dense_values_and_gradients(backend):
    in_a_new_process(check_on_a_gpu, backend)


def check_on_a_gpu(backend):
    if backend == "jax":
        from twinstep_jax import cudnn

        assert cudnn.is_available()
    else:
        import torch

        torch.set_default_device("cuda")
    for n, mask in itertools.product((100, LONG), masks(1)):
        assert_dense(backend, normal(4, 3, n, 2, 32), 4e-2, "bfloat16", **masks(n)[mask])
