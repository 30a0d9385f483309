import numpy as np
import pytest


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 6), {"kernel_size": (3, 3), "feature_group_count": 4, "strides": 2, "padding": 1}),
        ((7, 6), {"kernel_size": (1, 1), "strides": 2}),
        ((4, 3), {"kernel_size": (4, 2), "strides": 2, "padding": "SAME"}),
        ((9,), {"kernel_size": 5, "padding": "CIRCULAR"}),
        ((4, 4), {"kernel_size": (2, 2), "kernel_dilation": 2, "padding": "VALID"}),
    ],
)
def test_the_cpu_lowering_computes_what_xla_does(shape, options):
    from flax import nnx

    from twinstep_jax.convolution import convolve, speed_up

    layer = nnx.Conv(4, 4, **options, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((2, *shape, 4), np.float32)
    expected = nnx.jit(lambda layer: layer(x))(layer)
    speed_up(layer)
    assert layer.conv_general_dilated is convolve
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), expected, atol=1e-5)
