"""The Fréchet statistics that UniTok and Infinity share."""

import numpy as np

from twinstep_zoo.fid import Moments


def test_moments_gathered_in_uneven_batches_are_those_of_the_whole():
    features = np.random.default_rng(0).normal(1e6, 1, (50, 4))
    moments = Moments()
    for part in np.split(features, [1, 1, 20]):
        moments.add(part)
    np.testing.assert_allclose(moments.covariance, np.cov(features, rowvar=False), atol=1e-8)
    assert np.isclose(moments.distance_to(Moments().add(features + 3)), 4 * 3**2)
