import functools
import os

import pytest
from hypothesis import settings

from commands import BACKENDS, CHECKOUT, Command, train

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
os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(CHECKOUT / "build/test-wandb")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def twinstep(tmp_path):
    """Runs a command to its end, in an empty folder."""

    def call(*arguments, expect=0, **options):
        return Command(*arguments, cwd=tmp_path, **options).wait(expect).output

    return call


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that tests share, and so only read."""

    @functools.cache
    def call(*arguments):
        return train(tmp_path_factory.mktemp("trained") / "run", *arguments)

    return call
