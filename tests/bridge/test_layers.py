"""The layers' operators agree with torch, in their values and in their gradients."""

import itertools
import re
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bridged import assert_agrees, both_ways
from layer_cases import FAMILIES, grid_sampling, made
from processes import in_a_new_process
from twinstep_bridge import dtypes, lowering, registry
from twinstep_bridge.lines import Untraceable
from twinstep_bridge.tracing import Call, trace


@pytest.fixture
def used(monkeypatch):
    """Collects the operators that are lowered."""
    found, lower = set(), lowering._lowered
    monkeypatch.setattr(lowering, "_lowered", lambda n, *x: found.add(n.target) or lower(n, *x))
    return found


def assert_all_agree(cases, dtype=torch.float32, **options):
    """Runs the cases in one compilation. Each has inputs of its own, so none hides another."""
    inputs = [made(each, dtype) for _, *each in cases]

    def together(*tensors):
        given, found = iter(tensors), []
        for (function, *_), own in zip(cases, inputs, strict=True):
            result = function(*itertools.islice(given, len(own)))
            found += result if isinstance(result, tuple) else [result]
        return torch.cat([each.flatten() for each in found if each.is_floating_point()]), *found

    assert_agrees(together, *itertools.chain(*inputs), **options)


@pytest.mark.system
@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator_has_a_case_and_agrees_with_torch(family, used):
    assert_all_agree(family())
    module = f"twinstep_bridge.operators.{family.__name__}"
    own = {each for each in registry.built_in() if registry.lowering_of(each).__module__ == module}
    assert own and not own - used


@pytest.mark.learn
@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
@pytest.mark.parametrize("family", [each for each in FAMILIES if each is not grid_sampling])
def test_the_operators_agree_in_16_bits(family, dtype, tolerance):
    """torch rounds a grid's coordinates to 16 bits as well, and so reads other pixels."""
    cases = [each for each in family() if torch_runs(each, dtype)]
    assert len(cases) > len(family()) / 2
    assert_all_agree(cases, dtype, tolerance=tolerance)


def torch_runs(case, dtype):
    try:
        case[0](*made(case[1:], dtype))
    except NotImplementedError:
        return False
    return True


def with_gradient(function, *tensors):
    """Lowers a function, and returns its sum and its gradients as a function of arrays."""
    inputs = dict(zip("abcd", tensors, strict=False))
    floats = [name for name, each in inputs.items() if each.is_floating_point()]
    call = Call(nn.Module(), lambda seen: (function(*seen.values()).sum(), None), floats)
    lowered = trace(call, inputs)

    def step(*arrays):
        given = dict(zip(inputs, arrays, strict=True))
        total = lambda own: lowered(given | own, jax.random.key(0))[0]  # noqa: E731
        return jax.value_and_grad(total)({name: given[name] for name in floats})

    return jax.jit(step)


@pytest.mark.parametrize(
    "function", [F.cross_entropy, lambda table, tokens: F.embedding(tokens, table).relu()]
)
def test_a_label_or_a_token_out_of_range_is_not_finite(function):
    step = with_gradient(function, x := torch.ones(3, 3), torch.arange(3))
    for last in (2, 3, -1):
        assert np.isnan(step(x.numpy(), np.array([0, 1, last]))[0]) == (last != 2)


def test_products_of_bf16_are_not_widened_and_are_summed_in_float32():
    x = torch.ones(1, 1001, dtype=torch.bfloat16)
    step, ones = with_gradient(lambda x: F.linear(x, x, -1000 * x[0, :1]), x), dtypes.as_array(x)
    assert step(ones)[0] == 1
    assert re.search(r"dot_general.*xbf16>, .*xbf16>\) -> .*xf32>", step.lower(ones).as_text())


@pytest.mark.parametrize(
    "function, x, cause",
    [
        (partial(F.interpolate, scale_factor=1.05), torch.ones(1, 1, 11), "give size="),
        (partial(F.interpolate, size=3, mode="bilinear"), torch.ones(1, 1, 2, 2).byte(), "float"),
    ],
)
def test_resizing_that_could_differ_from_torchs_is_refused(function, x, cause):
    with pytest.raises(Untraceable, match=cause):
        both_ways(function, x)


@pytest.mark.system
@pytest.mark.parametrize("training, autocast", [(True, False), (False, False), (True, True)])
def test_running_statistics_move_as_in_torch(training, autocast):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(2),
        nn.Flatten(2),
        nn.BatchNorm1d(4, affine=False),
    )
    layers(torch.randn(3, 3, 5, 2))
    layers[4].eps = 1.0  # Two features would leave almost no gradient.
    twice = torch.autocast("cpu", enabled=autocast)(lambda x: layers(x) + layers(2 * x + 1))
    options = {"module": layers.train(training), "tolerance": 0.1 if autocast else 1e-4}
    assert_agrees(twice, torch.randn(3, 3, 5, 2), **options)


def check_on_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch"))
    table, kernel = torch.randn(5, 4), torch.randn(4, 4, 3, 3)
    layer = nn.GRU(4, 4, batch_first=True).requires_grad_(False)

    def function(x, grid, tokens):
        x = F.conv_transpose2d(F.max_pool2d(F.group_norm(F.conv2d(x, kernel), 2), 2), kernel)
        x = F.interpolate(F.pad(F.avg_pool2d(x, 2), (1, 1, 1, 1), "reflect"), 5, mode="bilinear")
        x = F.grid_sample(x, grid, align_corners=False)
        x = F.scaled_dot_product_attention(x, x, x, tokens[:, None, None] > 0)
        x = layer(x[:, 0] + F.embedding(tokens, table))[0]
        return F.cross_entropy(x.mT, tokens % 4)

    tensors = *made([(6, 4, 8, 8), (6, 4, 4, 2)]), torch.randint(5, (6, 4))
    step, arrays = with_gradient(function, *tensors), [each.numpy() for each in tensors]
    program = step.lower(*(split := jax.device_put(arrays, rows))).compile()
    assert not re.findall("all-gather|all-to-all|collective-permute", program.as_text())
    function(tensors[0].requires_grad_(), *tensors[1:]).backward()
    np.testing.assert_allclose(program(*split)[1]["a"], tensors[0].grad, atol=1e-4, rtol=1e-3)


@pytest.mark.learn
def test_no_device_needs_anothers_examples():
    in_a_new_process(check_on_two_devices)
