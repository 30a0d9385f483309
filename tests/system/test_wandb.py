"""The real W&B client, against a stand-in for its server."""

import os
import subprocess
import sys

import pytest

from commands import toy, train
from wandb_server import KEY, serving

pytestmark = pytest.mark.system
DOCTOR = "doctor", "backend=lightning", "backend.devices=1", "tracker=wandb"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        yield server


@pytest.mark.parametrize("kept_in", ["netrc", "settings"])
def test_a_login_is_found_where_the_client_finds_it(kept_in, server, twinstep, tmp_path):
    texts = {
        "netrc": f"machine {server.url.removeprefix('http://')} login user password {KEY}\n",
        "settings": f"[default]\napi_key = {KEY}\n",
    }
    (tmp_path / kept_in).write_text(texts[kept_in])
    output = twinstep(*DOCTOR, env={"NETRC": str(tmp_path / "netrc")})
    assert "The server accepts the login" in output and KEY not in output


def test_a_login_that_the_server_refuses_is_named(server, twinstep):
    output = twinstep(*DOCTOR, env={"WANDB_API_KEY": KEY[::-1]}, expect=1)
    assert "the credentials are refused" in output and KEY[::-1] not in output


def test_an_offline_run_that_was_resumed_syncs_as_one_run(server, tmp_path):
    arguments = toy("backend=lightning", "tracker=wandb", "tracker.mode=offline")
    train(tmp_path / "run", *arguments, "run.stop_at=7")
    run = train(tmp_path / "run", *arguments)
    advice = run.output.partition("To upload: ")[2].splitlines()[0]
    env = os.environ | {"WANDB_API_KEY": KEY}
    subprocess.run(
        f"{sys.executable} -m {advice}", shell=True, cwd=tmp_path, env=env, check=True, timeout=120
    )
    assert list(server.runs) == [run.summary["id"]]
    rows = server.history(run.summary["id"])
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == list(enumerate(run.curve(), 1))
    # W&B drops a row whose own counter does not rise.
    assert [row["_step"] for row in rows] == list(range(len(rows)))
