"""Two hosts, each in network, host name and mount namespaces of its own, joined by a veth pair.

They have Debian's /etc/hosts, in which a machine's own name resolves to loopback. Each has a cache
and a scratch folder of its own, and a web proxy is set that leads nowhere.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from commands import Command, Run, assert_same, toy, train

pytestmark = pytest.mark.system
ADDRESSES = {"ada": "10.77.0.1", "bob": "10.77.0.2"}
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
TORCHRUN = Path(sys.executable).with_name("torchrun")
BECOME_HOST = (
    'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs none "$3" && shift 3 && '
    'exec "$@"'
)


def ip(*arguments):
    return subprocess.run([IP, *arguments], capture_output=True, text=True, check=True).stdout


def remove(namespace):
    for pid in ip("netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", namespace)


@pytest.fixture
def on_both(tmp_path):
    """Runs a command under torchrun on both hosts, and returns what the first one printed."""
    spaces = {host: f"twinstep-{host}-{secrets.token_hex(4)}" for host in ADDRESSES}
    (local := tmp_path / "local").mkdir()
    env = {"XDG_CACHE_HOME": str(local / "cache"), "no_proxy": None, "NO_PROXY": None}
    env |= dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9")

    def start(rank, host, arguments):
        lines = [f"{'127.0.1.1' if n == host else a} {n}\n" for n, a in ADDRESSES.items()]
        (names := tmp_path / f"{host}.hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        prefix = [IP, "netns", "exec", spaces[host], "unshare", "--uts", "--mount"]
        prefix += ["sh", "-c", BECOME_HOST, "sh", host, names, local]
        prefix += [TORCHRUN, "--nnodes=2", f"--node-rank={rank}", "--master-addr=ada"]
        return Command(*arguments, cwd=tmp_path, env=env, prefix=prefix)

    def call(*arguments, expect=0):
        first, second = (start(rank, host, arguments) for rank, host in enumerate(ADDRESSES))
        first.wait(expect, timeout=600)
        if expect == 0:
            second.wait(timeout=600)
        return first.output

    with contextlib.ExitStack() as stack:
        for name in spaces.values():
            if not IP or subprocess.run([IP, "netns", "add", name], check=False).returncode:
                assert not os.environ.get("CI"), "CI must be able to make network namespaces"
                pytest.skip("needs iproute2, and the privilege to make network namespaces")
            stack.callback(remove, name)
        ends = [["name", "wire", "netns", name] for name in spaces.values()]
        ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host, name in spaces.items():
            ip("-n", name, "address", "add", f"{ADDRESSES[host]}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield call


def test_two_hosts_train_as_one(backend, on_both, trained, tmp_path):
    arguments = toy(f"backend={backend}")
    output = on_both(*arguments, "backend.sharding=fsdp", "run.dir=run")
    run = Run(tmp_path / "run")
    assert_same(run, trained(*arguments), 1e-5)
    assert run.summary["attempts"][0]["backend"]["nodes"] == 2
    assert ("JAX_COMPILATION_CACHE_DIR" in output) == (backend == "jax")


def test_the_doctor_sums_between_hosts_and_finds_a_folder_that_is_not_shared(on_both):
    output = on_both("doctor", "checkpoint.dir=local/checkpoints", expect=1)
    assert "2 device(s) on ada (10.77.0.1), bob (10.77.0.2) summed" in output
    assert "FAIL  checkpoint.dir Rank(s) 1 do not find what rank 0 writes" in output
    assert "ok    run.root" in output and "warn  compile cache" in output


RENUMBERED = """
from pathlib import Path

import jax
from toy import Toy

initialize = jax.distributed.initialize


def backwards(address, size, rank, **more):
    initialize(address, size, size - 1 - rank, **more)
    Path(__file__).with_name(f"rank-{rank}").touch()


jax.distributed.initialize = backwards
"""


def test_jax_may_number_its_processes_in_another_order_as_on_a_tpu(trained, tmp_path):
    (tmp_path / "renumbered.py").write_text(RENUMBERED)
    arguments = toy("backend=jax", "eval.samples=7")
    layout = "backend={devices:2,processes:2,sharding:fsdp}"
    model = f"--config-dir={tmp_path}", "model._target_=renumbered.Toy"
    run = train(tmp_path / "run", *arguments, *model, layout)
    assert len(list(tmp_path.glob("rank-*"))) == 2, "both were renumbered"
    assert_same(run, trained(*arguments), 1e-5)
