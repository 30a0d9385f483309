"""Streamed shards and mixtures as commands, with real processes and a real S3 server."""

import json
import lzma
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import shard_servers
from commands import CHECKOUT, Command, Run, assert_same, toy, train, wait_until
from pictures import write
from shard_sets import CAPTIONED, captions, on_layout, shard, shard_set
from twinstep.data.images.captioned.dataset import Captioned


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def toy_on_shards(root, *overrides):
    targets = "model._target_=pictures.PictureToy", f"dataset._target_={CAPTIONED}"
    keys = f"dataset.root='{root}'", "dataset.image_size=8"
    return toy(*targets, *keys, "backend=lightning", *overrides)


@pytest.mark.system
def test_s3_with_dropped_connections_and_a_kill_ends_like_local_shards(place, s3_port, tmp_path):
    root = shard_set(tmp_path / "shards", [14, 9, 20, 11, 16, 13], padding=200_000)
    os.truncate(root / "s-002.tar", 3_000_000)
    place.fs.put(f"{root}/", f"{place.url}/", recursive=True)
    keys = "dataset.shuffle_mb=1", "dataset.skip_damaged=true", "schedule.batch_size=4"
    keys += "schedule.steps=40", "checkpoint.every=7", "model.delay=0.02"
    local = train(tmp_path / "local", *toy_on_shards(root, *keys, "dataset.stream=true"))
    assert local.summary["metrics"]["train/damaged_shards"] > 0

    arguments, run = toy_on_shards(f"{place.url}/s-{{000..005}}.tar", *keys), Run(tmp_path / "run")
    with shard_servers.dropping_proxy(s3_port, every=7_000_000) as proxy:
        env = {"AWS_ENDPOINT_URL": f"http://{shard_servers.HOST}:{proxy.port}"}
        command = Command(*arguments, "dataset.workers=2", "run.dir=run", cwd=tmp_path, env=env)
        command.wait_for(lambda: run.step >= 17).signal(signal.SIGKILL)
        command.wait(-signal.SIGKILL)
        before = proxy.dropped
        train(run.path, *arguments, env=env)
    assert 0 < run.summary["attempts"][1]["first_step"] < 40 and 0 < before < proxy.dropped
    assert_same(run, local)


@pytest.mark.system
def test_folders_on_s3_are_split_copied_or_refused(place, twinstep, tmp_path):
    names = "train/0.tar", "train/1.tar", "val/0.tar"
    for number, name in enumerate(names):
        place.fs.pipe_file(f"{place.url}/{name}", shard(number, 3))

    def prepare(root, *keys, **options):
        return twinstep("prepare", *toy_on_shards(root, *keys), **options)

    assert "a stream of 2 shard(s) for training and 3 held-out" in prepare(place.url)
    assert "6 training and 3 held-out" in prepare(f"{place.url}/*/*.tar", "dataset.stream=false")
    assert "no tar shard there" in prepare(f"{place.url}/absent", expect=2)
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "cannot be listed: PermissionError" in prepare(place.url, env=wrong, expect=2)


@pytest.mark.system
def test_a_held_out_shard_that_is_replaced_on_s3_is_copied_again(place, twinstep):
    for number, name in enumerate(["train/0.tar", "val/0.tar", "val/1.tar"]):
        place.fs.pipe_file(f"{place.url}/{name}", shard(number, 3))
    assert "and 6 held-out" in twinstep("prepare", *toy_on_shards(place.url))
    assert len(shard(9, 4)) == len(shard(2, 3))
    place.fs.pipe_file(f"{place.url}/val/1.tar", shard(9, 4))
    assert "and 7 held-out" in twinstep("prepare", *toy_on_shards(place.url))


_READ_AT_URLS = """
import json, sys

def stay_on_loopback(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", arguments
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1", arguments

sys.addaudithook(stay_on_loopback)
from shard_sets import captions, on_layout
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.errors import RunError, UsageError

def outcome(url):
    try:
        data = Captioned(root=url, image_size=4, retries=3).open()
        return [data.fingerprint, captions(on_layout(data, 3, 4)[0])]
    except (RunError, UsageError) as error:
        return str(error)

print(json.dumps([outcome(url) for url in sys.argv[1:]]))
"""


@pytest.mark.system
@pytest.mark.parametrize("home", ["gs://bucket", "hf://datasets/owner/repo@v1"])
def test_the_other_stores_give_the_local_stream(home, tmp_path):
    served = write(tmp_path / "served", {f"bad/cursed-{n}.tar": shard(n, 1) for n in range(2)})
    local = Captioned(
        root=str(shard_set(served / "a", [3, 4, 5])), image_size=4, stream=True
    ).open()
    patterns = "a", "a/s-{000..002}.tar", "?/*.tar", "a/s-{000..003}.tar", "bad"
    with shard_servers.store(served) as server:
        done = subprocess.run(
            [sys.executable, "-c", _READ_AT_URLS, *(f"{home}/{each}" for each in patterns)],
            cwd=CHECKOUT / "tests/support",
            env=shard_servers.environment(server.port, tmp_path),
            capture_output=True,
            text=True,
            check=False,
        )
    assert not done.returncode, done.stderr
    *found, missing, cursed = json.loads(done.stdout.splitlines()[-1])
    assert found == [[local.fingerprint, captions(on_layout(local, 3, 4)[0])]] * 3
    assert "s-003.tar, but there is no tar shard" in missing
    assert "could not be read in 4 attempt(s)" in cursed


@pytest.mark.system
def test_a_mixture_continues_on_two_ranks_and_follows_its_phases(tmp_path):
    def source(name, sizes, more):
        root = shard_set(tmp_path / name, sizes)
        return f"dataset.sources.{name}={{_target_:{CAPTIONED},root:'{root}',image_size:8{more}}}"

    arguments = toy(
        "model._target_=pictures.PictureToy",
        "dataset._target_=twinstep.data.mixture.dataset.Mixture",
        source("web", [9, 12, 7, 10, 8], ",stream:true"),
        source("own", [20], ""),
        "dataset.weights.web=3",
        "dataset.phases.finetune.web=0",
        "backend=lightning",
    )
    straight = train(tmp_path / "straight", *arguments)
    run = train(tmp_path / "run", *arguments, "backend.devices=2", "run.stop_at=7")
    assert_same(train(run.path, *arguments), straight, 1e-5)
    metrics = run.summary["metrics"]
    assert (metrics["train/examples_web"], metrics["train/examples_own"]) == (
        12 * 12,
        12 * 4 + 8 * 16,
    )
    assert metrics["eval/examples"] == metrics["eval_web/examples"] + metrics["eval_own/examples"]


@pytest.mark.learn
def test_a_language_model_trains_on_a_mixture_of_texts(tmp_path, twinstep):
    book = lzma.decompress(
        (CHECKOUT / "experiments/twinstep_zoo/text/prose/opticks.txt.xz").read_bytes()
    )
    write(tmp_path, {"quiet.txt": book[:60_000], "loud.txt": book[200_000:230_000].upper()})
    arguments = ["+experiment=language_model", "dataset=mixture", "backend=lightning"]
    for name in ("quiet", "loud"):
        arguments += [f"+dataset@dataset.sources.{name}=text", f"dataset.sources.{name}.length=64"]
        arguments += [f"dataset.sources.{name}.root={tmp_path}/{name}.txt"]
    run = train(tmp_path / "run", *arguments, "dataset.weights.loud=0", "schedule.steps=60")
    metrics = run.summary["metrics"]
    assert (metrics["train/examples_quiet"], metrics["train/examples_loud"]) == (60 * 16, 0)
    assert metrics["eval_quiet/loss"] + 1 < metrics["eval_loud/loss"]
    twinstep("eval", run.path, "--split", "loud")
    (record,) = (json.loads(each.read_text()) for each in run.path.glob("evaluations/*.json"))
    assert record["metrics"]["eval_loud/loss"] == pytest.approx(metrics["eval_loud/loss"])
    refusal = twinstep(*arguments, "dataset.sources.loud.length=32", expect=2)
    assert "length is 64 in quiet, and 32 in loud" in refusal


@pytest.mark.learn
@pytest.mark.parametrize("experiment", ["unitok", "infinity"])
def test_the_zoo_trains_on_streamed_shards(experiment, tmp_path, twinstep):
    root = shard_set(tmp_path / "shards", [20] * 6)
    arguments = [f"+experiment={experiment}", "dataset=captioned", f"dataset.root={root}"]
    arguments += ["dataset.stream=true", "dataset.image_size=32", "schedule.steps=10"]
    if experiment == "infinity":
        arguments += [
            "model.ratios=[1]",
            "needs.tokenizer.overrides=['backend=lightning','schedule.steps=10']",
        ]
    twinstep(*arguments, "backend=lightning", "run.dir=run")
    assert Run(tmp_path / "run").summary["metrics"]["eval/examples"] == 20
    assert "examples" in twinstep("eval", "run")


def first_step(arguments, folder):
    """Returns the seconds until a new command has logged a step, and its peak memory in bytes."""
    run, peak, started = Run(folder / "run"), 0, time.monotonic()
    paths = filter(None, (str(CHECKOUT / "tests/support"), os.environ.get("PYTHONPATH")))
    options = {"cwd": folder, "cold": True, "env": {"PYTHONPATH": os.pathsep.join(paths)}}
    command = Command(*arguments, "run.dir=run", "schedule.steps=100000", **options)
    process = psutil.Process(command.pid)

    def has_stepped():
        nonlocal peak
        assert command.status is None, command.output
        family = (Path(f"/proc/{p.pid}/status") for p in (process, *process.children(True)))
        peaks = (each.read_text().partition("VmHWM:")[2].split()[:1] for each in family)
        peak = max(peak, sum(int(size) * 1024 for each in peaks for size in each))
        return run.step

    try:
        wait_until(has_stepped)
        return time.monotonic() - started, peak
    finally:
        command.signal(signal.SIGTERM)
        command.wait(None)


@pytest.mark.learn
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_100_000_shards_start_in_under_a_gigabyte(where, tmp_path, request):
    """Prints the seconds that the first step takes to come, which `pytest -s` shows."""
    root, names = tmp_path / "shards", [f"s-{n:06}.tar" for n in range(100_000)]
    if where == "disk":  # Hard links cost nothing, so these shards can fill the lanes' windows.
        originals = shard_set(tmp_path / "originals", [120] * 40, padding=100_000)
        root.mkdir()
        for number, name in enumerate(names):
            os.link(originals / f"s-{number % 40:03}.tar", root / name)
    else:
        place = request.getfixturevalue("place")
        root, contents = place.url, [shard(n, 3) for n in range(1000)]
        with ThreadPoolExecutor(8) as threads:
            put = lambda n: place.fs.pipe_file(f"{root}/{names[n]}", contents[n % 1000])  # noqa: E731
            list(threads.map(put, range(len(names))))
    arguments = toy_on_shards(f"{root}/s-{{000000..099999}}.tar", "dataset.stream=true")
    arguments += ["schedule.batch_size=32"] * (where == "disk")
    seconds, memory = first_step(arguments, tmp_path)
    print(f"\n{where}: the first step after {seconds:.0f} s, in {memory / 1e6:.0f} MB")
    assert memory < 1e9
