"""What is read from a traced program, and from a compiled one."""

import jax
import jax.numpy as jnp

from twinstep_jax.programs import Program
from twinstep_jax.traffic import bytes_sent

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
        return (kernel @ both.astype(jnp.bfloat16)).sum() + both.sum(), None

    weights = dict.fromkeys(("kernel", "both"), jax.ShapeDtypeStruct((4, 4), jnp.float32))
    assert Program(forward, weights).dtypes == {"kernel": jnp.bfloat16, "both": jnp.float32}
