"""The time from the start of a command to its first step."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import contest
from workloads import PROJECT

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial"
IN_SECONDS = {"unit": "s", "scale": 1}


def seconds_to_a_step(*arguments, folder=None):
    """Runs Python until it prints a loss. Runs and caches go to `folder`, or else to a new one."""
    env = os.environ | {"XDG_CACHE_HOME": (folder := folder or tempfile.mkdtemp())}
    for name in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as run:
        times = [time.perf_counter() for line in run.stdout if re.search(r"\d+/\d+ +loss", line)]
    assert run.returncode == 0
    return times[0] - started


def twinstep(*words, folder=None):
    return seconds_to_a_step("-m", "twinstep", *words, folder=folder)


def start():
    project = shutil.copytree(TUTORIAL, Path(tempfile.mkdtemp(), "tutorial"))
    script = shutil.copy(PROJECT / "plain_script.py", project)
    words = f"--config-dir={project}", "+experiment=torch_spirals", "run.stop_at=1"
    turns = functools.partial(twinstep, *words), functools.partial(seconds_to_a_step, script)
    for turn in turns:
        turn()  # Python compiles the modules once.
    yield contest("start/lightning", *turns, **IN_SECONDS, fewest=8)


def depth():
    words = f"--config-dir={PROJECT}", "+experiment=transformer", "backend=jax", "run.stop_at=1"
    for key, kind in (("compile/depth", "Transformer"), ("compile/depth/scanned", "Scanned")):
        model = functools.partial(twinstep, *words, f"model._target_=transformer_flax.{kind}")
        turns = (functools.partial(model, f"model.depth={blocks}") for blocks in (24, 4))
        yield contest(key, *turns, **IN_SECONDS, fewest=5)


def warm_start():
    def both_starts():
        words, folder = ("+experiment=mae_resnet", "backend=jax"), tempfile.mkdtemp()
        return [twinstep(*words, f"run.stop_at={step}", folder=folder) for step in (3, 6)][::-1]

    yield contest("warm_start/jax", both_starts, **IN_SECONDS, fewest=5)
