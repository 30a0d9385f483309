"""What the torch twins build on the device equals the NumPy arrays that the Flax twins use."""

import itertools

import numpy as np
import pytest

from twinstep_zoo.infinity import scales
from twinstep_zoo.infinity.torch_scales import Rotations, per_token
from twinstep_zoo.layers import resampling, torch_resampling
from twinstep_zoo.merlot_reserve import positions, torch_positions
from twinstep_zoo.unitok.dino import position_factor, position_resampling


@pytest.mark.parametrize("kind", ["area", "linear"])
def test_resampling_matrices_agree(kind):
    for sizes in itertools.product((1, 2, 3, 7, 16, 37, 111), repeat=2):
        found = getattr(torch_resampling, kind)(*sizes, "cpu")
        np.testing.assert_allclose(found, getattr(resampling, kind)(*sizes), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("grid", "side"), [(37, 18), (4, 1), (4, 9)])
def test_dinos_positions_are_resized_alike(grid, side):
    found = torch_resampling.bicubic(grid, position_factor(grid, side), "cpu")
    np.testing.assert_allclose(found, position_resampling(grid, side, side)[0], atol=1e-5)


def test_infinitys_levels_and_rotations_are_equal_for_every_ratio():
    rotations = Rotations(8)
    for each in itertools.starmap(scales.Scales, itertools.product(scales.RATIOS, (1, 4, 13))):
        np.testing.assert_array_equal(rotations.of(each), scales.rotation(each, 8))
        np.testing.assert_array_equal(per_token(range(each.count), each, "cpu"), each.levels)
    assert not rotations.state_dict()


@pytest.mark.parametrize(
    ("name", "sizes"), [("of_patches", (3, 20)), ("of_audio", (30,)), ("of_span", (15,))]
)
def test_merlot_reserves_positions_agree(name, sizes):
    found = getattr(torch_positions, name)(*sizes, "cpu")
    np.testing.assert_allclose(found, getattr(positions, name)(*sizes), atol=5e-6)
