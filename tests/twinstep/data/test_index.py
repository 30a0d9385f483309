"""Indexes are built once, outside the data, and survive kills and company."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from pictures import noise_folder, plain, shades, write
from twinstep import UsageError
from twinstep.cli.main import run
from twinstep.data.images import files
from twinstep.data.images.folder import ImageFolder
from twinstep.host import progress


@pytest.fixture
def opened(root):
    write(root, {f"{name}/{n}.png": plain(10 * n) for name in "abcd" for n in range(2)})
    return lambda **more: ImageFolder(root=str(root), image_size=4, val_fraction=0, **more).open()


@pytest.fixture
def listed(monkeypatch):
    """The names of the folders that are read. One that `stop_at` holds is interrupted."""

    class Log(list):
        stop_at = None

    def list_folder(folder, tick, original=files.list_folder):
        if folder.name == log.stop_at:
            raise KeyboardInterrupt
        log.append(folder.name)
        return original(folder, tick)

    log = Log()
    monkeypatch.setattr(files, "list_folder", list_folder)
    return log


def test_a_second_start_lists_nothing_and_the_source_is_untouched(opened, listed, root, cache):
    def state():
        return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}

    before, first = state(), opened()
    assert len(listed) == 5
    assert opened().fingerprint == first.fingerprint
    assert len(listed) == 5
    assert state() == before and any(cache.iterdir())


def test_a_stale_index_is_replaced_while_a_running_job_keeps_its_own(opened, root):
    running = pickle.dumps(opened().train)
    write(root, {"a/00.png": plain(99)})
    assert shades(opened().train)[:3] == [0, 99, 10]
    assert shades(pickle.loads(running)) == [0, 10] * 4


def test_an_interrupted_build_goes_on_where_it_was(opened, listed, root, cache, tmp_path):
    listed.stop_at = "d"
    with pytest.raises(KeyboardInterrupt):
        opened()
    (journal,) = cache.rglob("journal")
    journal.write_bytes(journal.read_bytes()[:-5])  # as a kill would leave the entry of c
    write(root, {"a/2.png": plain(20)})
    listed.stop_at, listed[:] = None, []
    resumed = opened()
    assert listed == ["a", "c", "d"]
    assert resumed.fingerprint == opened(cache=str(tmp_path / "other")).fingerprint


@pytest.mark.parametrize("pattern", ["index.json", "names-*.npy"])
def test_a_damaged_index_is_built_again(pattern, opened, cache):
    expected = shades(opened().train)
    paths = list(cache.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])
    assert shades(opened().train) == expected


def test_of_several_ranks_one_builds(opened, listed):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: opened(), range(4)))
    assert len({data.fingerprint for data in results}) == 1
    assert len(listed) == 5


def test_a_cache_that_cannot_be_written_names_the_way_out(opened, root):
    with pytest.raises(UsageError, match=r"cannot be written .*dataset\.cache="):
        opened(cache=str(root / "a/0.png"))


@pytest.mark.parametrize("on_terminal", [False, True])
def test_prepare_shows_progress_and_then_has_nothing_to_do(on_terminal, root, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(on_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    command = ["prepare", "+experiment=mae_resnet", "dataset=image_folder"]
    command += [f"dataset.root={noise_folder(root)}", "dataset.image_size=16"]
    assert run(command) == 0
    first = capsys.readouterr().out
    assert ("\x1b[" in first, "\n  17 files, 50%\n" in first) == (on_terminal, not on_terminal)
    assert run(command) == 0
    *splits, second = capsys.readouterr().out.splitlines()
    assert splits == ["train: train", "val: val"]
    assert "32 training and 10 held-out examples in 2 classes" in second and second in first
    assert run([*command, "dataset.image_size=16,32"]) == 2
