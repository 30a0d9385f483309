"""Checkpoints on a real S3 server. None here names gs://, whose client would look for Google."""

import filecmp
import json
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import s3_server
from commands import PROJECT, Command, Run, assert_same, toy, train
from twinstep.runs import storage
from twinstep.runs.checkpoint_files import checksum

pytestmark = pytest.mark.system
TORCH = toy("backend=lightning")


@pytest.fixture
def cache(tmp_path):
    """Options for a command whose downloads go to a cache of this test's own."""
    return {"env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}


def test_a_kill_during_a_save_changes_nothing(backend, place, trained, tmp_path):
    arguments = toy(f"backend={backend}", "model.dropout=0.1")
    kill = "+callbacks.kill={_target_:trouble.KillInUpload,step:12}"
    run = train(tmp_path / "run", *arguments, place.setting, kill, expect=-signal.SIGKILL)
    assert place.steps(run) == ([4, 12], [4]), "The kill did not land during the save."

    shutil.rmtree(run.path / "checkpoints.partial")  # Only the bucket may be relied on.
    assert "from step 4" in train(run.path, *arguments, place.setting).output
    assert_same(run, trained(*arguments))
    assert place.steps(run) == ([12, 20], [12, 20])
    assert not list(run.path.glob("checkpoints*"))


def test_ranks_share_the_files_and_the_other_backend_continues(place, trained, tmp_path):
    hashed = tmp_path / "hashed"
    spy = f"+callbacks.spy={{_target_:trouble.ListHashed,file:{hashed}}}"
    arguments = *toy("backend.sharding=fsdp"), place.setting, spy
    run = train(tmp_path / "run", *arguments, "backend={devices:2,processes:2}", "run.stop_at=7")
    assert any("7/state/ocdbt.process_1/" in name for name in place.files(run))
    train(run.path, *arguments, "backend=lightning", "backend.devices=2", "run.stop_at=15")
    assert any("15/state/shard-00002" in name for name in place.files(run))
    by_rank_0 = hashed.read_text()
    assert "ocdbt.process_0/" in by_rank_0 and "shard-00001" in by_rank_0
    assert "ocdbt.process_1/" not in by_rank_0 and "shard-00002" not in by_rank_0
    train(run.path, *toy(), place.setting)
    assert [attempt["first_step"] for attempt in run.summary["attempts"]] == [0, 7, 15]
    assert_same(run, trained(*toy("backend=jax")), 1e-5)


def test_retention_and_going_back(place, trained, tmp_path):
    keep = "checkpoint={keep_last:1,keep_every:9,keep_best:eval/loss,best_is:max}", "eval.every=3"
    run = train(tmp_path / "run", *TORCH, "run.stop_at=2")
    train(run.path, *TORCH, *keep, place.setting)
    assert (run.checkpoints, place.steps(run)) == ([2], ([3, 9, 18, 20], [3, 9, 18, 20]))

    before = {name: place.fs.cat_file(path) for name, path in place.files(run).items()}
    train(run.path, *TORCH, *keep, place.setting, "run.resume_from=9", "run.stop_at=10")
    assert place.steps(run) == ([3, 9, 10], [3, 9, 10])
    aside = place.files(run, "checkpoints.aside")
    aside = {name.partition("/")[2]: place.fs.cat_file(path) for name, path in aside.items()}
    assert b'"step": 20' in aside.pop("metrics.jsonl")
    assert aside == {name: each for name, each in before.items() if name[:2] in ("18", "20")}

    assert "from step 10" in train(run.path, *TORCH, "eval.every=3").output
    assert (run.checkpoints, place.steps(run)[1]) == ([12, 20], [3, 9, 10])
    assert_same(run, trained(*TORCH, "eval.every=3"))


def test_damage_is_passed_over_and_an_outage_is_not(place, trained, tmp_path):
    arguments = *TORCH, place.setting, "checkpoint={every:5,keep_last:null}"
    run = train(tmp_path / "run", *arguments, "run.stop_at=16")
    output = train(run.path, *TORCH, env={"AWS_SECRET_ACCESS_KEY": "wrong"}, expect=2).output
    assert "A request for s3://" in output and "damaged" not in output

    weights = {int(n.split("/")[0]): p for n, p in place.files(run).items() if "state/" in n}
    place.fs.pipe_file(weights[16], place.fs.cat_file(weights[16])[:-1] + b"!")
    place.fs.rm_file(weights[15])
    manifest = json.loads(place.fs.cat_file(path := place.files(run)["12/manifest.json"]))
    manifest["files"] |= {"../../../planted": {}}
    del manifest["checksum"]
    place.fs.pipe_file(path, json.dumps(manifest | {"checksum": checksum(manifest)}).encode())

    output = train(run.path, *arguments).output
    for words in ("fails its checksum", "does not exist", "outside the checkpoint", "from step 10"):
        assert words in output
    assert_same(run, trained(*TORCH))


def test_every_command_reads_a_run_in_a_bucket(place, cache, twinstep, tmp_path):
    run = train(tmp_path / "run", *TORCH, place.setting, "run.stop_at=15")
    assert "Downloading" not in run.output
    url = f"{place.url}/{run.summary['id']}/checkpoints"

    assert f"Downloading {url}/15" in twinstep("export", run.path, "-o", "out", **cache)
    np.testing.assert_equal(load_file(tmp_path / "out/ema.safetensors"), run.weights("ema"))
    (copy,) = tmp_path.glob("cache/twinstep/checkpoints/*/state/*")
    copy.write_bytes(b"rotten")
    trust = f"--config-dir={PROJECT}"
    assert "Downloading" not in twinstep("eval", run.path, trust, **cache)
    assert "not a checkpoint" in twinstep("export", url, "-o", "no", expect=2)

    os.utime(copy.parents[1], (0, 0))
    twinstep("export", f"{url}/12", "-o", "earlier", **cache)
    assert json.loads((tmp_path / "earlier/model.json").read_text())["step"] == 12
    assert not copy.exists(), "A copy that was long unused is removed."

    start = f"init_from={run.path}", "init.moments=true", "optimizer.lr=0", "run.stop_at=1"
    new = train(tmp_path / "new", *TORCH, *start, **cache)
    assert f"Took the raw weights of {url}/15" in new.output
    np.testing.assert_equal(new.weights(), run.weights())
    by_url = train(tmp_path / "by-url", *TORCH, f"init_from={url}/15", *start[1:], **cache)
    assert_same(by_url, new)
    assert "loss" in twinstep("eval", f"{url}/12", trust, **cache)

    assert "stopped" in twinstep("runs", tmp_path)
    back = "plan", *TORCH, place.setting, f"run.dir={run.path}", "run.resume_from=12"
    assert "step 12" in twinstep(*back)


def test_a_file_that_goes_in_parts_comes_back_whole(place, tmp_path):
    """s3fs sends 100 MiB or more in parts. The name would be a pattern to most of fsspec."""
    name, contents = "a[0]/b*c", np.random.default_rng(0).bytes(101 * 2**20)
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_bytes(contents)
    storage.upload(tmp_path, f"{place.url}/[x]", [name])
    assert "-" in place.fs.info(f"{place.url}/[x]/{name}")["ETag"], "It went in one piece."
    storage.copy(f"{place.url}/[x]", f"{place.url}/[x]2", [name])
    storage.remove(f"{place.url}/[x]")
    assert storage.files_under(place.url) == [f"[x]2/{name}"]
    storage.download(f"{place.url}/[x]2", tmp_path / "back", [name])
    assert filecmp.cmp(tmp_path / name, tmp_path / "back" / name, shallow=False)


@pytest.mark.parametrize("trouble", ["secret", "rights", "bucket", "endpoint"])
def test_an_unusable_bucket_is_refused_before_the_first_step(
    trouble, place, s3_port, twinstep, tmp_path
):
    closed = s3_server.environment(*s3_server.free_ports(1)) | {"AWS_MAX_ATTEMPTS": "1"}
    env, url, words = {
        "secret": ({"AWS_SECRET_ACCESS_KEY": "wrong"}, place.url, "signature"),
        "rights": (s3_server.environment(s3_port, "reader"), place.url, "Access Denied"),
        "bucket": ({}, "s3://absent/runs", "a bucket that does not exist"),
        "endpoint": (closed, place.url, "Could not connect"),
    }[trouble]
    output = twinstep(*TORCH, f"checkpoint.dir={url}", env=env, expect=2)
    assert f"checkpoint.dir={url}" in output and words in output
    assert "Traceback" not in output and not (tmp_path / "runs").exists()


def test_a_save_that_the_bucket_refuses_fails_the_run(place, tmp_path):
    place.fs.mkdir("fleeting")
    endless = "schedule.steps=100000", "model.delay=0.05", "checkpoint.every=10", "run.dir=run"
    command = Command(*TORCH, *endless, "checkpoint.dir=s3://fleeting", cwd=tmp_path)
    run = Run(tmp_path / "run")
    command.wait_for(lambda: run.step and run.summary["checkpoint"])
    place.fs.rmdir("fleeting")
    output = command.wait(expect=1).output
    assert "could not be saved in s3://fleeting/" in output and "Traceback" not in output
    assert "The last good checkpoint is s3://fleeting/" in run.summary["error"]
