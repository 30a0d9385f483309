"""Users' datasets, samplers and streams give batches that no layout and no stop can change."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import CHECKOUT, PROJECT
from twinstep.config.composer import Composer
from twinstep.contracts.ranks import World
from twinstep.contracts.trees import flattened, rebuilt
from twinstep.data.batches import EvalBatches, Share
from twinstep.data.loaders import streams
from twinstep.data.prefetch import prefetched
from twinstep.data.sample import sample_batch
from twinstep.errors import UsageError
from twinstep.experiment.feeding import training_stream
from twinstep.experiment.stages import Experiment
from twinstep.host import plain_data
from twinstep.training.resume import Start

PROJECTS = CHECKOUT / "tests/support/lightning_projects"
JITTERED = "dataset.train._target_=loading.Jittered", "schedule.batch_size=4"
STREAMED = "dataset._target_=loading.streamed"


def experiment(*overrides, **more):
    lines = ["model._target_=stranger_torch.Net", "model.features=1", *overrides]
    return Experiment(Composer([PROJECT, PROJECTS]).config(lines), **more)


def read(experiment, count, start=0, position=None):
    """Returns the real rows of each batch's inputs, the places, and the position after them."""
    rows, places = [], []
    with training_stream(experiment, Start(start, {}, position=position)) as stream:
        for _ in range(count):
            batch = next(stream)
            rows.append(rebuilt(batch)[0][batch["weight"] > 0].tolist())
            places.append(stream.place)
        return SimpleNamespace(
            rows=rows, places=places, position=json.loads(json.dumps(stream.position()))
        )


def on_two_ranks(*overrides, **reading):
    """Each rank is a thread. Only one runs at a time, as each seeds the global generators."""
    values, barrier, turn = [None, None], threading.Barrier(2, timeout=120), threading.Lock()

    def rank(number):
        def gather(value):
            values[number] = json.dumps(value)
            turn.release()
            barrier.wait()
            found = list(map(json.loads, values))
            barrier.wait()
            turn.acquire()
            return found

        with turn:
            place = {
                "world": World(number, 2, number, 2),
                "backend": SimpleNamespace(gather=gather),
            }
            return read(experiment(*overrides, "backend.devices=2", **place), **reading)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(rank, range(2))
    assert first.places == second.places
    first.rows = [a + b for a, b in zip(first.rows, second.rows, strict=True)]
    return first


def numbers(found, epoch):
    rows = (rows for rows, at in zip(found.rows, found.places, strict=True) if at.epoch == epoch)
    return [round(row[0]) for batch in rows for row in batch]


def test_augmentation_follows_the_example_and_the_epoch_alone():
    whole = read(experiment(*JITTERED), 10)
    assert read(experiment(*JITTERED), 4, start=6).rows == whole.rows[6:]
    assert on_two_ranks(*JITTERED, count=10).rows == whole.rows
    noise = np.concatenate(whole.rows)[:, 1:]
    assert len(np.unique(noise)) == noise.size, "every generator gives each example other numbers"
    assert read(experiment(*JITTERED, "seed=1"), 1).rows != whole.rows[:1]


@pytest.mark.system
def test_workers_change_nothing():
    for data in (JITTERED, [STREAMED]):
        expected = read(experiment(*data), 9).rows
        assert read(experiment(*data, "dataset.workers=2"), 9).rows == expected


@pytest.mark.system
def test_worker_init_fn_runs_for_training_and_for_held_out_examples():
    loaded = experiment("dataset._target_=loading.initialised")
    held_out = EvalBatches(loaded.data.val, lambda batch, draws: batch, Share(4), 0, 4)
    with prefetched(held_out, workers=1) as batches:
        found = sorted(rebuilt(next(batches))[0].tolist())
    assert found == read(loaded, 1).rows[0] == [100, 101, 102, 103]


def test_reading_leaves_the_steps_own_generators_alone():
    loaded = experiment(*JITTERED)
    with training_stream(loaded, Start(0, {})) as stream:
        np.random.seed(3)
        next(stream)
        assert np.random.rand() == np.random.RandomState(3).rand()


def test_randomness_that_no_seed_reaches_is_named():
    with pytest.warns(UserWarning, match="Unseeded gives another example"):
        prints = {
            experiment("dataset.train._target_=loading.Unseeded").data.fingerprint for _ in "ab"
        }
    assert len(prints) == 1, "or the run could never be continued"


def test_a_weighted_sampler_and_its_partial_batch_are_honoured():
    loaded = experiment("dataset._target_=loading.weighted")
    found = read(loaded, 6)
    assert (loaded.batch_size, loaded.steps_per_epoch) == (4, 3)
    assert [len(rows) for rows in found.rows] == [4, 4, 2] * 2
    assert set(numbers(found, 0)) <= {0, 1, 2} and numbers(found, 0) != numbers(found, 1)
    assert len({row[1] for rows in found.rows for row in rows}) == 20, "repeats are augmented anew"
    assert read(loaded, 2, start=4).rows == found.rows[4:]


def test_a_distributed_sampler_gives_the_whole_dataset_and_is_told_the_epoch():
    found = read(experiment("dataset._target_=loading.distributed"), 12)
    assert sorted(numbers(found, 0)) == sorted(numbers(found, 1)) == list(range(22))
    assert numbers(found, 0) != numbers(found, 1)


def test_separate_targets_take_a_collate_fn_and_a_batch_sampler():
    sampler = "{_target_: torch.utils.data.BatchSampler, _args_: [[5,3,1,4,2], 2, false]}"
    more = "dataset.collate_fn._target_=loading.ragged", f"dataset.batch_sampler={sampler}"
    found = read(experiment(JITTERED[0], *more), 4)
    assert numbers(found, 0) == [5, 3, 1, 4, 2]
    assert [np.shape(rows) for rows in found.rows] == [(2, 4), (2, 3), (1, 4), (2, 4)]
    assert read(experiment(JITTERED[0], *more), 1, start=3).rows == found.rows[3:]


@pytest.mark.parametrize("key", ["dataset._target_", "dataset.train._target_"])
def test_pictures_texts_and_nested_examples_come_back_as_they_were(key):
    with training_stream(
        experiment(f"{key}=loading.Mixed", "schedule.batch_size=4"), Start(0, {})
    ) as stream:
        pictures, rest = rebuilt(next(stream))
    assert (pictures.shape, pictures.dtype) == ((4, 2, 3, 1), np.uint8)
    assert rest["name"].tolist() == [f"é{n}" for n in pictures[:, 0, 0, 0]]
    assert (rest["pair"].left.shape, rest["pair"].right.shape) == ((4, 2), (4, 2))


trees = st.recursive(
    st.integers(),
    lambda below: (
        st.dictionaries(st.text("ab.1", min_size=1), below, min_size=1)
        | st.lists(below, min_size=1, max_size=12).map(tuple)
    ),
)


@given(trees)
def test_a_tree_is_rebuilt_from_its_columns_in_any_order(tree):
    def boxed(node):
        if isinstance(node, dict):
            return {key: boxed(each) for key, each in node.items()}
        return tuple(map(boxed, node)) if isinstance(node, tuple) else [node]

    assert rebuilt(dict(sorted(flattened(boxed(tree)).items()))) == boxed(tree)


@pytest.mark.parametrize("kind", ["Counting", "Files"])
def test_ranks_share_a_stream_and_use_each_example_once_an_epoch(kind):
    found = on_two_ranks(STREAMED, f"dataset.kind={kind}", count=20)
    assert sorted(numbers(found, 0)) == sorted(numbers(found, 1)) == list(range(21))
    if kind == "Counting":
        assert found.rows == read(experiment(STREAMED), 20).rows
        assert numbers(found, 0) != numbers(found, 1)


@pytest.fixture
def workers_in_place(monkeypatch):
    """Gives each rank two readers without the seconds that their processes take to start."""

    def readers(loader, batching, _, gather, made=streams.JoinedStream):
        local = [streams._Local(streams.StreamReader(loader, batching)) for _ in range(2)]
        return made(loader, batching, local, gather)

    monkeypatch.setattr(streams, "JoinedStream", readers)


@pytest.mark.parametrize(
    ("kind", "drop_last"), itertools.product(["Counting", "Files"], [False, True])
)
@pytest.mark.system
def test_a_stream_resumes_exactly_from_every_step(kind, drop_last, workers_in_place):
    lines = STREAMED, f"dataset.kind={kind}", f"dataset.drop_last={drop_last}"
    whole = on_two_ranks(*lines, count=12)
    assert len(set(numbers(whole, 0))) == len(numbers(whole, 0))
    assert not drop_last or {len(rows) for rows in whole.rows} == {4}
    for step in range(1, 11, 2 - (kind == "Files")):
        position = on_two_ranks(*lines, count=step).position
        rest = on_two_ranks(*lines, count=12 - step, start=step, position=position)
        assert (rest.rows, rest.places) == (whole.rows[step:], whole.places[step:])


@pytest.mark.system
def test_another_layout_continues_a_stream_only_if_that_is_exact():
    position = on_two_ranks(STREAMED, count=3).position
    assert read(experiment(STREAMED), 5, 3, position).rows == read(experiment(STREAMED), 8).rows[3:]
    position = on_two_ranks(STREAMED, "dataset.kind=Files", count=3).position
    with pytest.raises(UsageError, match="holds only for 2 process"):
        read(experiment(STREAMED, "dataset.kind=Files"), 1, 3, position)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_streams_own_state_is_used_unless_it_misses(lag):
    loaded = experiment("dataset.train._target_=loading.Seeking", f"dataset.train.lag={lag}")
    whole, position = read(loaded, 12), read(loaded, 10).position
    kind = type(loaded.data.train.dataset)
    kind.made = 0
    assert read(loaded, 2, 10, position).rows == whole.rows[10:]
    assert (kind.made > 10 * 32) == bool(lag)


@pytest.mark.system
@pytest.mark.parametrize("shards", [1, 4])
def test_a_shuffled_stream_of_hugging_faces_is_shared_and_resumed(shards, workers_in_place):
    lines = "dataset._target_=loading.hugging_face", f"dataset.shards={shards}"
    whole = on_two_ranks(*lines, count=14)
    assert {len(rows) for rows in whole.rows} == {4}
    assert sorted(numbers(whole, 0)) == list(range(40))
    for step in (3, 11):
        position = on_two_ranks(*lines, count=step).position
        assert (
            on_two_ranks(*lines, count=3, start=step, position=position).rows
            == whole.rows[step:][:3]
        )


def test_reading_another_split_does_not_disturb_a_generator_that_streams_share():
    loaded = experiment(STREAMED, "dataset.kind=Drawing")
    expected = read(loaded, 4).rows[3]
    with training_stream(loaded, Start(0, {})) as stream:
        for _ in range(3):
            next(stream)
            sample_batch(loaded.data.val)
        assert rebuilt(next(stream))[0].tolist() == expected


def test_a_stream_that_has_changed_is_named():
    position = read(experiment(STREAMED), 2).position
    with pytest.warns(UserWarning, match="THE STREAM HAS CHANGED"):
        read(experiment(STREAMED, "dataset.size=40"), 1, 2, position)


def test_overfitting_repeats_the_first_batch():
    first = read(experiment(*JITTERED), 1).rows
    assert read(experiment(*JITTERED, "debug=overfit"), 7, start=3).rows == first * 7


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([STREAMED, "schedule.steps=2epochs"], "does not say how long it is"),
        ([STREAMED, "dataset.size=0"], "gives no whole batch"),
        ([STREAMED, "dataset.batch_size=null"], "batch_size=None"),
        ([STREAMED, "backend.microbatches=3"], "schedule.batch_size=6"),
        (["dataset.train._target_=loading.Counting", "dataset.shuffle=true"], "cannot be shuffled"),
        (["dataset._target_=loading.Jittered"], "dataset.train._target_"),
        (["dataset._target_=loading.Mixed", "schedule.batch_size=0"], "the data has none"),
        (["dataset._target_=tagger.Words", "schedule.batch_size=8"], "beside a batch_sampler"),
        (["dataset._target_=tagger.Words"], "Only a LightningModule"),
        (
            [
                JITTERED[0],
                "dataset.shuffle=false",
                "dataset.sampler._target_=torch.utils.data.RandomSampler",
            ],
            "excludes shuffle",
        ),
    ],
)
@pytest.mark.system
def test_what_cannot_be_honoured_is_refused(lines, message):
    with pytest.raises(UsageError, match=message):
        loaded = experiment(*lines)
        _ = loaded.steps_per_epoch, loaded.timeline
        read(loaded, 1)


def test_stored_state_holds_plain_data_and_can_name_no_code():
    import collections
    import pickle

    import torch

    value = {
        1: (np.float32(2), np.arange(3)),
        "a": collections.deque([torch.ones(2, 3).bfloat16().T]),
    }
    again = plain_data.decoded(plain_data.encoded(value))
    assert repr(again) == repr(value)
    assert plain_data.encoded([print]) is None
    with pytest.raises(UsageError, match="not plain data"):
        plain_data.decoded(pickle.dumps(print))
