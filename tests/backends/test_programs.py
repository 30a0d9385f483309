"""What is read from a traced program, and from a compiled one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinstep.contracts.backend_config import BackendConfig
from twinstep_jax.gathering import Gathering
from twinstep_jax.layout import Layout
from twinstep_jax.programs import narrowest_dtypes
from twinstep_jax.traffic import bytes_sent
from twinstep_jax.transposes import with_transposes_folded

COMPILED = """\
%turn (x: f32[4]) -> f32[32] {
  ROOT %whole = f32[32]{0} all-gather(%x), replica_groups=[1,8]<=[8], dimensions={0}
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %loop = f32[32]{0} while(%x), body=%turn, backend_config={"known_trip_count":{"n":"3"}}
  %sums = (f32[], bf16[2,3]{1,0}) all-reduce(%a, %b), replica_groups={{0,1},{2,3},{4,5},{6,7}}
  ROOT %part = f32[4]{0} reduce-scatter(%loop), replica_groups={}, dimensions={0}
}
"""


def test_traffic_follows_each_collectives_group_and_each_loops_length():
    expected = {"all-gather": 3 * 7 * 16, "all-reduce": 4 + 12, "reduce-scatter": 7 * 16}
    assert bytes_sent(COMPILED, 8) == expected


def test_only_a_weight_that_is_always_rounded_may_be_sent_rounded():
    def forward(weights):
        kernel, both = weights["kernel"].T.astype(jnp.bfloat16), weights["both"]
        return (kernel @ both.astype(jnp.bfloat16)).sum() + both.sum()

    weights = dict.fromkeys(("kernel", "both"), jax.ShapeDtypeStruct((4, 4), jnp.float32))
    assert narrowest_dtypes(forward, weights) == {"kernel": jnp.bfloat16}


@pytest.mark.parametrize("exact_in_backward", [False, True])
def test_a_weight_that_only_the_backward_pass_uses_exactly_is_sent_whole(exact_in_backward):
    def rounded(weight):
        return weight.astype(jnp.bfloat16).astype(jnp.float32) ** 2

    square = jax.checkpoint(rounded)
    if exact_in_backward:
        square = jax.custom_vjp(rounded)
        square.defvjp(lambda w: (rounded(w), w), lambda w, slope: (2 * w * slope,))

    def gradient(names, weights):
        settings = BackendConfig(devices=2, sharding="fsdp", precision="bf16")
        gathering = Gathering(Layout(jax.devices()[:1], (1, 1)), names, settings)
        return gathering.grad(lambda own: (square(own["w"]).sum(), None), weights, ["w"])[0]["w"]

    weights, run = {"w": jnp.full(2, 1.001)}, jax.jit(gradient, static_argnums=0)
    assert run(("w",), weights).tolist() == run((), weights).tolist()
    lines = run.lower(("w",), weights).as_text().splitlines()
    assert any("sharding" in line and "xbf16>" in line for line in lines) != exact_in_backward


@pytest.mark.parametrize(
    ("pattern", "order", "is_folded"),
    [
        ("ab,ac", (1, 0), True),
        ("abd,ac", (2, 0, 1), True),
        ("abd,ac", (1, 2, 0), False),
        ("eab,eac", (0, 2, 1), False),
    ],
)
def test_a_transposed_product_is_made_with_its_factors_swapped(pattern, order, is_folded):
    rng, (left, right) = np.random.default_rng(0), pattern.split(",")
    x, y = (rng.standard_normal([ord(axis) - 95 for axis in each], "f4") for each in (left, right))
    summed, batched = ([left.index("a")],) * 2, ([0] * ("e" in left),) * 2

    def function():
        product = jax.lax.dot_general(x, y, (summed, batched))
        return {"turned": product.transpose(order), "product": product}

    traced = jax.make_jaxpr(lambda: with_transposes_folded(function))()
    assert ("transpose" not in str(traced)) == is_folded
    for name, each in with_transposes_folded(function).items():
        np.testing.assert_allclose(each, function()[name], atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 6), 0), ((3, 6), 1), ((8, 4, 6), 2), ((4, 8, 3), 1), ((6,), 0), ((3, 5), None)],
)
def test_a_matrix_is_split_by_rows_and_a_stack_keeps_its_layers_whole(shape, axis):
    layout = Layout(jax.devices()[:1], (1, 1))
    layout.shards = 2
    spec = tuple(layout.of_parameter(shape).spec)
    assert (spec.index("shard") if spec else None) == axis
