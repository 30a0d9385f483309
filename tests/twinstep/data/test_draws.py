import numpy as np
from scipy import stats

from twinstep import Draws
from twinstep.contracts.draws import random_bits


def draws(seed=0, step=0, rows=200):
    return Draws(seed, "train", step, step * rows + np.arange(rows))


def test_the_generator_is_splitmix64():
    assert random_bits(np.zeros(1, np.uint64), np.arange(2)).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
    ]


def test_draws_have_their_distributions():
    assert stats.kstest(draws().uniform("u", 50).ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(draws().normal("n", 50).ravel(), "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(draws().integers("i", 7, 50).ravel())).pvalue > 0.01


def test_seed_step_and_name_each_give_unrelated_draws():
    base = draws().uniform("a", 50).ravel()
    for other in (
        draws(seed=1).uniform("a", 50),
        draws(step=1).uniform("a", 50),
        draws().uniform("b", 50),
    ):
        assert abs(np.corrcoef(base, other.ravel())[0, 1]) < 0.04


def test_shared_draws_are_one_for_the_batch_and_change_with_the_step():
    first, second = (draws(step=step).shared().uniform("a") for step in (0, 1))
    assert len(set(first)) == 1
    assert first[0] != second[0]
