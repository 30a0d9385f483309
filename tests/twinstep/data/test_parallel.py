"""Preparation gives one result, however it is spread over cores and tasks, or interrupted."""

import functools
import os
import signal
import time

import numpy as np
import pytest

from commands import CHECKOUT
from pictures import configured, encoded, noise, tar, write
from twinstep import RunError, UsageError
from twinstep.caching import indexed, on_all_cores, own_share
from twinstep.data import parallel
from twinstep.data.images import aspects
from twinstep.host.parts import Part, PartDone, as_part


@pytest.fixture
def with_a_worker(tmp_path, monkeypatch):
    """Maps `work` over four items. This process waits until a worker has taken one."""
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    parent, taken = os.getpid(), tmp_path / "taken"

    def call(work):
        def both(item):
            if os.getpid() != parent:
                taken.touch()
                return work(item)
            deadline = time.monotonic() + 60
            while not taken.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return item, parent

        return on_all_cores(both, range(4))

    return call


def test_results_come_in_order_from_several_processes(with_a_worker):
    items, processes = zip(*with_a_worker(lambda item: (item, os.getpid())), strict=True)
    assert (items, len(set(processes))) == ((0, 1, 2, 3), 2)


@pytest.mark.system
@pytest.mark.parametrize("error", [UsageError("bad"), OSError(28, "full")], ids=repr)
def test_a_workers_error_is_raised_as_it_is(with_a_worker, error):
    def fail(item):
        raise error

    with pytest.raises(type(error), match=str(error.args[-1])):
        with_a_worker(fail)


@pytest.mark.system
def test_a_worker_that_dies_is_reported_with_its_item(with_a_worker):
    with pytest.raises(RunError, match=r"ended while it prepared [01]\."):
        with_a_worker(lambda item: os.kill(os.getpid(), signal.SIGKILL))


def test_a_slurm_job_uses_only_the_cores_that_it_was_given(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert parallel.usable_cores() == 1


class Lengths:
    """An index of five files' lengths, which notes the files that it reads."""

    def __init__(self, folder):
        self.paths = [folder / str(n) for n in range(5)]
        self.cache, self.read, self.stop_at = str(folder / "cache"), [], None
        for n, path in enumerate(self.paths):
            path.write_text("x" * n)

    def measure(self, path):
        if path.name == self.stop_at:
            raise KeyboardInterrupt
        self.read.append(int(path.name))
        return len(path.read_text())

    def build(self, builder):
        return {}, {"lengths": list(builder.parts(self.paths, self.measure, lambda path: [path]))}

    def __call__(self, part=None, splits=True):
        self.read = []
        with as_part(part and Part.parse(part)):
            return indexed(self.cache, self.paths[0], self.build, splits=splits).notes["lengths"]


@pytest.fixture
def lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
    return Lengths(tmp_path)


@pytest.mark.parametrize("first", ["0/3", "3/3"])
def test_each_task_does_its_share_and_the_last_joins_them(lengths, first, tmp_path):
    for part, share in {first: [0, 3], "2/3": [2]}.items():
        with pytest.raises(PartDone):
            lengths(part)
        assert lengths.read == share
    assert (lengths("1/3"), lengths.read) == ([0, 1, 2, 3, 4], [1, 4])
    assert (lengths(), lengths.read) == ([0, 1, 2, 3, 4], [])
    assert not list(tmp_path.glob("cache/indexes/*/parts"))


def test_the_join_does_what_is_missing_changed_or_cut_short(lengths, tmp_path):
    with pytest.raises(PartDone):
        lengths("0/2")
    lengths.paths[2].write_text("changed")
    (cut,) = (p for p in tmp_path.glob("cache/indexes/*/parts/*.json") if p.read_text() == "4")
    cut.write_text("")
    assert (lengths(), sorted(lengths.read)) == ([0, 1, 7, 3, 4], [1, 2, 3, 4])


def test_an_interruption_loses_only_the_item_in_hand(lengths):
    lengths.stop_at = "3"
    with pytest.raises(KeyboardInterrupt):
        lengths()
    lengths.stop_at = None
    assert (lengths(), lengths.read) == ([0, 1, 2, 3, 4], [3, 4])


def test_an_index_that_does_not_split_is_built_whole_and_once(lengths):
    assert (lengths("1/2", splits=False), lengths.read) == ([0, 1, 2, 3, 4],) * 2
    assert (lengths("2/2", splits=False), lengths.read) == ([0, 1, 2, 3, 4], [])


def test_any_cache_can_be_shared_out(tmp_path):
    done = {"c"}
    share = functools.partial(own_share, tmp_path, "abcde", done.__contains__)
    with pytest.raises(PartDone), as_part(Part(0, 2)), share() as items:
        done.update(items)
    assert items == ["a", "e"]
    with share() as items:
        assert items == ["b", "d"]


def test_shards_and_pictures_sizes_are_the_same_from_parts(tmp_path, monkeypatch):
    def shard(n):
        pictures = {f"{k}.png": encoded(noise(k, 8, 4 + 4 * n)) for k in range(2)}
        return tar(pictures | {f"{k}.txt": f"{n} {k}" for k in range(2)})

    def opened(cache, part=None):
        dataset = configured(
            "captioned", f"root={root}", f"cache={tmp_path / cache}", "val_fraction=0"
        )
        with as_part(part):
            return aspects.in_buckets(dataset.open(), {0.5: (4, 8), 1.0: (8, 8), 2.0: (8, 4)})

    monkeypatch.setattr(aspects, "_AT_ONCE", 2)
    root = write(tmp_path / "set", {f"{n}.tar": shard(n) for n in range(3)})
    for number in (0, 1):  # The second finishes the shards' index, and starts on the sizes.
        with pytest.raises(PartDone):
            opened("parts", Part(number, 2))
    joined, whole = opened("parts", Part(0, 2)), opened("whole")
    assert joined.fingerprint == whole.fingerprint
    np.testing.assert_array_equal(joined.train.buckets.of, whole.train.buckets.of)
    assert len(set(whole.train.buckets.of)) > 1


@pytest.mark.parametrize("text", ["3/2", "1", "0/0", "-1/2", "a/b"])
def test_a_part_that_cannot_be_is_refused(text):
    with pytest.raises(UsageError, match="should be I/N"):
        Part.parse(text)


@pytest.mark.parametrize(
    ("array", "expected"),
    [((3, 1, 8, 8, 1), "2/8"), ((20, 10, 40, 4, 10), "1/4"), ((5, 1, 7, 3, 1), "4/7")],
)
def test_an_arrays_task_knows_its_part(array, expected, monkeypatch, capsys):
    for name, value in zip(("ID", "MIN", "MAX", "COUNT", "STEP"), array, strict=True):
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert str(Part.of_slurm_array()) == expected
    assert ("not evenly spaced" in capsys.readouterr().err) == (expected == "4/7")


@pytest.mark.system
def test_data_that_cannot_be_split_says_so(twinstep, tmp_path):
    splice = "prepare", "+experiment=splice", f"+dataset.cache={tmp_path}"
    outputs = [twinstep(*splice, "--part", part) for part in ("1/2", "2/2")]
    assert all("cannot be split" in each for each in outputs)
    assert ["Indexing" in each for each in outputs] == [True, False]


@pytest.mark.system
def test_only_one_task_runs_a_users_own_preparation(twinstep):
    project = f"--config-dir={CHECKOUT / 'docs/lightning/configs'}"
    outputs = [twinstep("prepare", project, "--part", part) for part in ("0/2", "1/2")]
    assert all("cannot be split" in each for each in outputs)
    assert ["is ready" in each for each in outputs] == [True, False]
