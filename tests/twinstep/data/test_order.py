"""`dataset.shuffle=false` keeps the order, or is refused."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest

from commands import PROJECT
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import training_settings
from twinstep.data.batches import OrderedBatches, Share
from twinstep.datasets import Buckets
from twinstep.experiment.stages import Experiment


class Numbers:
    def __init__(self, split):
        self.start = 0 if split == "train" else 1000

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"index": self.start + index}


class SelfShuffling(Numbers):
    def __init__(self, split, shuffle="often"):
        super().__init__(split)
        self.facts = {"shuffle": shuffle}


class TakesAnything(SelfShuffling):
    def __init__(self, split, **options):
        super().__init__(split, **options)


class Endless:
    def __init__(self, split):
        pass

    def __iter__(self):
        return iter([{"index": 0}] * 40)


@pytest.fixture
def experiment(monkeypatch):
    monkeypatch.setitem(sys.modules, "ordered", sys.modules[__name__])
    return lambda *words: Experiment(Composer([str(PROJECT)]).config(["+experiment=toy", *words]))


@pytest.mark.parametrize("dataset", ["dataset.train=40", "dataset={_target_:ordered.Numbers}"])
def test_every_epoch_is_in_the_datasets_order(experiment, dataset):
    batches = experiment(dataset, "dataset.shuffle=false", "schedule.batch_size=16").train_batches()
    seen = np.concatenate([batches[step]["index"] for step in range(4)])
    assert seen.tolist() == [*range(32)] * 2


def test_keeping_the_order_is_another_run(experiment):
    def settings(*words):
        return training_settings(experiment(*words).config)

    assert settings("dataset.shuffle=true") == settings()
    assert settings("dataset.shuffle=false") == settings() | {"dataset.shuffle": False}


def test_buckets_come_in_the_order_of_their_first_examples():
    @dataclass
    class Sorted:
        buckets: Buckets

        def __len__(self):
            return 8

        def read(self, indices, draws):
            return {"index": indices}

    source = Sorted(Buckets(np.array([1, 0, 1, 2, 0, 1, 1, 1])))
    batches = OrderedBatches(source, lambda batch, _: batch, Share(2), 0, 9)
    expected = [[0, 2], [1, 4], [3, 3], [5, 6], [0, 2]]
    assert [batches[step]["index"].tolist() for step in range(5)] == expected


@pytest.mark.parametrize("kind", ["SelfShuffling", "TakesAnything"])
def test_a_class_that_takes_the_key_still_gets_it(experiment, kind):
    dataset = f"dataset={{_target_:ordered.{kind}}}"
    assert experiment(dataset).facts == {"shuffle": "often"}
    assert experiment(dataset, "dataset.shuffle=rarely").facts == {"shuffle": "rarely"}
    with pytest.warns(UserWarning, match="Twinstep still shuffles"):
        assert experiment(dataset, "dataset.shuffle=false").facts == {"shuffle": False}


MIXTURE = (
    "dataset._target_=twinstep.data.mixture.dataset.Mixture",
    "+dataset.sources.a._target_=toy.Points",
)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*MIXTURE, "dataset.shuffle=false"), "cannot keep the order of a mixture"),
        ((*MIXTURE, "+dataset.sources.a.shuffle=false"), "sources.a.shuffle has no effect"),
        (("+eval.sets.b.dataset={_target_:toy.Points,shuffle:false}",), "nothing trains on"),
        (("dataset={_target_:ordered.Endless,shuffle:false}",), "orders itself"),
    ],
)
def test_it_is_refused_where_it_would_have_no_effect(experiment, words, message):
    with pytest.raises(UsageError, match=message):
        _ = experiment(*words).data
