import functools
import gc
import json
import os
import shutil
import sys
from importlib import metadata

import pytest

# First, since importing it closes all logging handlers, and Abseil's would close pytest's stream.
import submitit  # noqa: F401
from hypothesis import settings

import s3_server
from commands import BACKENDS, CHECKOUT, Command, train
from twinstep.cli.main import run as main
from twinstep.host.gpus import visible_gpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# No test may reach a real W&B account or server, whatever the machine has set up.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_ERROR_REPORTING": "false",
    "NETRC": os.devnull,
}
# Tests share one cache for compiled programs and indexes, and leave the user's alone.
os.environ["XDG_CACHE_HOME"] = str(CHECKOUT / "build/test-cache")
for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
    os.environ[name] = str(CHECKOUT / "build/test-wandb")
# Compiling is most of the tests' time, and XLA does it five times as fast if it does not optimise.
# An XLA_FLAGS of your own, even an empty one, turns that off.
QUICK_XLA = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):
    QUICK_XLA += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_XLA)
# Hundreds of commands start, and each would compile Twinstep's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Two tests share the cores, and a thread that spins would hold up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Tolerances and exact repeats are a CPU's. Only the tests marked `gpu` get the GPUs back.
GPUS = os.environ.setdefault("TWINSTEP_TEST_GPUS", ",".join(visible_gpus()))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Starts with the longest files, so that both workers end together."""
    items.sort(key=lambda item: item.path.name != "test_reference.py")
    gc.freeze()  # Tracing makes many objects, and each collection would walk both frameworks'.


@pytest.fixture(autouse=True)
def _gpus_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        if not GPUS:
            pytest.skip("needs an NVIDIA GPU")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS)
        monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def twinstep(tmp_path):
    """Runs a command to its end, in an empty folder."""

    def call(*arguments, expect=0, **options):
        return Command(*arguments, cwd=tmp_path, **options).wait(expect).output

    return call


@pytest.fixture
def runs(tmp_path, monkeypatch, capsys):
    """Calls `twinstep runs` in this process, and keeps what it printed as `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, expect=0):
        assert main(["runs", *arguments]) == expect
        call.out, call.err = capsys.readouterr()
        return json.loads(call.out) if "--json" in arguments else call.out

    return call


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that tests share, and so only read."""

    @functools.cache
    def call(*arguments):
        return train(tmp_path_factory.mktemp("trained") / "run", *arguments)

    return call


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("needs SeaweedFS's weed on the PATH")
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def place(s3_port, monkeypatch):
    """A new folder in a bucket, on the only server that this test's commands can find."""
    for name, value in s3_server.environment(s3_port).items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    return s3_server.Place(s3_port)
