"""Weighted sources."""

import functools
import json
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pictures import configured, read_all
from shard_sets import CAPTIONED, assert_equal_batches, captions, on_layout, shard_set, unchanged
from twinstep import Data, Dataset, UsageError
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised
from twinstep.data.batches import Share
from twinstep.data.buckets import Buckets
from twinstep.data.preparing import prepared
from twinstep.data.streamed import StreamedBatches, streamed
from twinstep.datasets import Arrays
from twinstep.experiment.stages import Experiment
from twinstep.runs.identity import movable_keys


@dataclass(frozen=True)
class Numbers(Dataset):
    first: int
    size: int = 10
    width: int = 1
    vocabulary: int = 5

    def open(self):
        def split(start, size):
            return Arrays({"n": np.arange(start, start + size)[:, None].repeat(self.width, 1)})

        train, val = split(self.first, self.size), split(-self.first - 2, 2)
        facts = {"vocab_size": self.vocabulary}
        return Data(
            train, val, str(self), facts, further={"test": lambda: split(self.first + 50, 1)}
        )


@dataclass(frozen=True)
class OnlyTested(Numbers):
    def open(self):
        return replace(super().open(), val_is_test=True)


class Pairs:
    """A user's own class, whose examples are tuples."""

    def __init__(self, split, first):
        self.first = first + 50 * (split == "val")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.full(2, self.first + index), self.first + index


class Ragged(Pairs):
    def __getitem__(self, index):
        return np.full(1 + index, self.first + index), self.first + index


class Labelled(Pairs):
    def __init__(self, split, first, classes=None, labels=None):
        super().__init__(split, first)
        self.classes = classes and list(classes)
        self.class_to_idx = labels and {name: n for n, name in enumerate(labels)}


def bare(first):
    return Pairs("train", first), Pairs("val", first)


def pad(examples, value):
    most = max(len(row) for row, _ in examples)
    rows = [np.pad(row, (0, most - len(row)), constant_values=value) for row, _ in examples]
    return {"rows": np.stack(rows), "n": np.array([[n] for _, n in examples])}


def loader(first, padding=None, replacement=False, processes=0):
    from torch.utils.data import DataLoader, RandomSampler

    items = Ragged("train", first)
    collate = None if padding is None else functools.partial(pad, value=padding)
    sampler = RandomSampler(items, replacement=True) if replacement else None
    return DataLoader(items, 2, sampler=sampler, collate_fn=collate, num_workers=processes)


def source(name, target=f"{__name__}.Numbers", **keys):
    entries = ",".join(f"{key}:{value}" for key, value in keys.items())
    return f"sources.{name}={{_target_:{target},{entries}}}"


TWO = source("a", first=0), source("b", first=100, size=7)
LOADER, LABELLED = f"{__name__}.loader", f"{__name__}.Labelled"
PADDED = source("a", LOADER, first=0, padding=-1), source("b", LOADER, first=100, padding=-1)
CLASSES = source("a", LABELLED, first=0, classes="xy"), source("b", LABELLED, first=100)
pytestmark = pytest.mark.filterwarnings("ignore:The source .* have no effect")


def mixture(*keys, prepare=lambda data: data):
    return prepared(configured("mixture", *keys).open(), prepare)


def numbers(batches):
    return np.array([batch["n"][:, 0] for batch in batches])


def test_each_batch_follows_the_weights_and_each_source_its_epochs():
    data = mixture(*TWO, source("c", first=200), "weights={a:7,b:3,c:0}")
    batches, position = on_layout(data, 50, 8)
    seen = numbers(batches)
    assert set((seen < 100).sum(1)) == {5, 6} and seen.max() < 200
    counts = data.stream.counts(position)
    assert counts["examples_a"] == (seen < 100).sum() == pytest.approx(280, abs=2)
    assert (counts["examples_b"], counts["examples_c"]) == ((seen >= 100).sum(), 0)
    assert counts["epoch"] == counts["epoch_b"] > 0
    epochs = seen[seen < 100][:200].reshape(20, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 20
    assert (seen < 100).mean(0).min() > 0.4 and (seen < 100).mean(0).max() < 0.95


def test_any_layout_continues_any_other_exactly(root):
    pictures = {"target": CAPTIONED, "image_size": 4, "val_fraction": 0}
    data = mixture(
        source("indexed", root=f"'{shard_set(root / 'a', [3])}'", **pictures),
        source("web", root=f"'{shard_set(root / 'b', [5, 4, 6])}'", stream=True, **pictures),
        "sources.web.skip_damaged=true",
        "phases.late.web=4",
    )
    options = {"phase_at": lambda step: "late" if step > 3 else "early"}
    whole, end = on_layout(data, 8, 8, **options)
    for stop, before, after in [(1, (2, 1), (8, 1)), (5, (2, 2), (1, 1))]:
        first, position = on_layout(data, stop, 8, *before, **options)
        saved = json.loads(json.dumps(position))
        rest, last = on_layout(data, 8 - stop, 8, *after, start=stop, position=saved, **options)
        assert_equal_batches(first + rest, whole)
        assert last == end
    assert data.stream.counts(end)["examples_web"] == pytest.approx(4 * 4 + 4 * 6.4, abs=1)
    assert {each[0] for each in captions(whole)} == set("012")
    assert all(batch["weight"].all() and not batch["damaged"].any() for batch in whole)


def test_a_phase_that_ends_early_changes_the_weights_at_once():
    data, end = mixture(*TWO, "phases.late.a=0"), [100]

    def phase_at(step):
        return "late" if step >= end[0] else "early"

    batches = StreamedBatches(data.train, unchanged, Share(4), 0, 6, data.stream, phase_at)
    with streamed(batches, 0, None, 0, lambda own: [own], lambda _: True) as feed:
        found = [next(feed), next(feed)]
        end[0] = 2
        found += [next(feed) for _ in range(4)]
    assert (numbers(found) < 100).sum(1).tolist() == [2, 2, 0, 0, 0, 0]
    assert sorted(numbers(found)[numbers(found) >= 100][:7]) == list(range(100, 107))
    assert (feed.place.counts["examples_a"], feed.place.counts["examples_b"]) == (4, 20)
    assert feed.place.counts["epoch"] == 20 / 7


def test_held_out_data_keeps_its_sources_names():
    data = configured("mixture", *TWO).open()
    found = {name: read_all(each)["n"].ravel().tolist() for name, each in data.val_sets.items()}
    assert found == {"a": [-2, -1], "b": [-102, -101]}
    assert read_all(data.val)["n"].ravel().tolist() == [-2, -1, -102, -101]
    tests = [read_all(each)["n"].ravel().tolist() for each in data.further["test"]().values()]
    assert tests == [[50, 150], [50], [150]]


def test_a_model_prepares_each_source_alone_with_the_facts_of_the_first():
    told = []

    def prepare(data):
        told.append((type(data.train), len(data.train), data.facts.get("size")))
        return replace(data, facts={"size": len(data.train), **data.facts})

    assert mixture(*TWO, prepare=prepare).facts == {"vocab_size": 5, "size": 10}
    assert told == [(Arrays, 10, None), (Arrays, 7, 10)]
    with pytest.raises(UsageError, match="a and b do not fit together: size is 10 in a, and 7"):
        mixture(*TWO, prepare=lambda data: replace(data, facts={"size": len(data.train)}))


@dataclass
class ByParity:
    source: Arrays
    buckets: Buckets

    def __len__(self):
        return len(self.source)

    def read(self, indices, draws):
        return {"n": self.source.read(indices, draws)["n"].repeat(1 + indices[0] % 2, 1)}


def test_with_buckets_each_batch_has_one_source_and_one_bucket():
    def prepare(data):
        return replace(data, train=ByParity(data.train, Buckets(np.arange(len(data.train)) % 2)))

    data = mixture(*TWO, "weights.a=3", prepare=prepare)
    batches, _ = on_layout(data, 40, 2)
    kinds = [{(n // 100, n % 2) for n in row} for row in numbers(batches).tolist()]
    assert all(len(each) == 1 for each in kinds) and len(set().union(*kinds)) == 4
    assert Counter(numbers(batches)[:, 0] < 100)[True] == pytest.approx(30, abs=1)
    assert_equal_batches(on_layout(data, 40, 2, ranks=2)[0], batches)


def test_a_users_own_classes_keep_the_form_of_their_batches():
    own = f"{__name__}.Pairs"
    data = mixture(source("a", own, first=0), source("b", own, first=100))
    inputs, targets = read_all(data.train)
    assert inputs[:, 0].tolist() == targets.tolist() == [0, 1, 2, 3, 100, 101, 102, 103]


def test_plain_datasets_mix_from_a_factory_and_by_split_without_a_warning():
    node = f"{{_target_:{__name__}.Pairs,split:train,first:100}}"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The source")
        data = mixture(source("a", f"{__name__}.bare", first=0), f"sources.b.train={node}")
    assert sorted(read_all(data.train)[1]) == [0, 1, 2, 3, 100, 101, 102, 103]
    assert read_all(data.val)[1].tolist() == [50, 51, 52, 53]


def test_a_loaders_lost_settings_are_named():
    with pytest.warns(match="The source a: .*batch_size=2.*shuffle=False.*num_workers=1"):
        mixture(source("a", LOADER, first=0, padding=0, processes=1))


def test_a_shared_collate_fn_pads_the_whole_batch():
    batches, _ = on_layout(mixture(*PADDED), 8, 4)
    assert (numbers(batches) < 100).sum(1).tolist() == [2] * 8
    for batch in batches:
        ns = batch["n"][:, 0].tolist()
        most = max(n % 100 for n in ns)
        assert batch["rows"].tolist() == [[n] * (1 + n % 100) + [-1] * (most - n % 100) for n in ns]
    with pytest.raises(UsageError, match="prepare_data wraps each source"):
        mixture(*PADDED, prepare=lambda data: replace(data, train=ByParity(data.train, None)))


def test_classes_that_agree_mix():
    assert len(mixture(*CLASSES, "sources.b.classes=xy", "sources.b.labels=xy").train) == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "dataset.sources is empty"),
        ([*TWO, "weights.aa=2"], "dataset.weights.aa is not a source. Did you mean a"),
        ([*TWO, "weights.a=-1"], "dataset.weights.a=-1.0 should be at least 0"),
        ([*TWO, "weights.a=0", "phases.end.b=0"], "dataset.phases.end leaves every source at 0"),
        ([*TWO, "sources.b.vocabulary=6"], "vocab_size is 5 in a, and 6 in b"),
        ([*TWO, "sources.b.width=2"], r"'n' is int64 of shape \(1,\) in a, and .*\(2,\) in b"),
        ([*CLASSES, "sources.b.classes=yx"], r"classes is \[x, y\] in a, and \[y, x\] in b"),
        ([*CLASSES, "sources.b.labels=yx"], "class_to_idx.x is 0 in a, and 1 in b"),
        ([*PADDED, "sources.b.padding=0"], "a has a collate_fn, and b has another"),
        ([*PADDED, "sources.b.padding=null"], "a has a collate_fn, and b has none"),
        ([*PADDED, "sources.b.replacement=true"], "The source b: .* or a sampler"),
        ([*TWO, "sources.b.size=0"], "The source b: It has no training examples"),
        ([*TWO, "sources.b.workers=2"], "dataset.sources.b.workers has no effect"),
        ([source("val", first=0)], "dataset.sources.val has the name of the validation split"),
        ([source("a", CAPTIONED, root="/absent")], "The source a: dataset.sources.a.root=/absent"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(keys, message):
    with pytest.raises(UsageError, match=message):
        mixture(*keys)


def test_a_source_that_holds_out_its_test_split_is_told_only_of_a_key_that_it_has(tmp_path):
    images, labels = np.zeros((20, 8, 8), np.uint8), np.arange(20) % 2
    arrays = {"x_train": images, "y_train": labels, "x_test": images + 1, "y_test": labels}
    np.savez(file := tmp_path / "a.npz", **arrays)
    given = source("a", "twinstep.data.images.arrays.NumpyImages", root=str(file))
    with pytest.raises(UsageError, match=r"with dataset\.sources\.a\.test_as_val=false"):
        mixture(given)
    mixture(given, "sources.a.test_as_val=false")
    with pytest.raises(UsageError, match=r"Give it a validation split\.$"):
        mixture(source("a", f"{__name__}.OnlyTested", first=0))


def test_phases_are_the_schedules_and_a_sources_data_may_move():
    keys = source("a", CAPTIONED, root="/absent"), "phases.finetun.a=2"
    lines = "+experiment=mae_resnet", "dataset=mixture", *(f"dataset.{key}" for key in keys)
    config = Composer([]).config([normalised(each) for each in lines])
    assert "dataset.sources.a.root" in movable_keys(config)
    with pytest.raises(UsageError, match=r"dataset\.phases\.finetun is not among schedule\.phases"):
        Experiment(config).check(inputs_here=False)
