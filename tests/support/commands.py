"""Runs the command as a user would, in a process of its own.

Importing a framework takes longer than training the toy model, so commands are forked from a
server that has imported both and has used neither, and so are their ranks and trials.
`Command(..., cold=True)` starts from nothing, as jobs on SLURM and ranks under torchrun do.
"""

import gc
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

import spares

CHECKOUT = Path(__file__).resolve().parents[2]
PROJECT = CHECKOUT / "tests/support/project"
BACKENDS = ("jax", "lightning")

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(
    [
        "flax.nnx",
        "orbax.checkpoint",
        "lightning.fabric",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint.state_dict",
        "grain",
        "hydra",
        "pydantic.main",
        "PIL.Image",
        "submitit",
        "rich.progress",
    ]
)


def _forked(arguments, cwd, env, output):
    gc.freeze()  # One collection over both frameworks' objects takes half a second.
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    multiprocessing.set_start_method(None, force=True)
    if any(word == "-m" or "devices" in word for word in arguments):
        spares.keep(4)
    from twinstep.cli.main import run

    sys.exit(run(arguments))


class Command:
    """A running `twinstep ARGUMENTS…`."""

    def __init__(self, *arguments, cwd, env=None, cold=False, prefix=()):
        self.arguments = [str(each) for each in arguments]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        env = {k: v for k, v in (os.environ | (env or {})).items() if v is not None}
        if cold or prefix:
            start = [*map(str, prefix)] or [sys.executable]
            self._process = subprocess.Popen(
                [*start, "-m", "twinstep", *self.arguments],
                cwd=cwd,
                env=env,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        else:
            task = (self.arguments, str(cwd), env, self._log.name)
            self._process = _forking.Process(target=_forked, args=task)
            self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.poll() if hasattr(self._process, "poll") else self._process.exitcode

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def signal(self, number):
        if self.status is None:
            os.kill(self.pid, number)

    def wait(self, expect=0, timeout=3600):
        try:
            wait_until(lambda: self.status is not None, timeout)
        finally:
            self.signal(signal.SIGKILL)
        shown = f"twinstep {shlex.join(self.arguments)}\n{self.output}"
        assert expect is None or self.status == expect, f"exit status {self.status}: {shown}"
        return self

    def wait_for(self, condition, timeout=300):
        wait_until(lambda: condition() or self.status is not None, timeout)
        assert condition(), self.output
        return self


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Run:
    """A run folder, read as a user's script would read it."""

    def __init__(self, path, output=""):
        self.path, self.output = Path(path), output

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def rows(self):
        path = self.path / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def step(self):
        return max((row["step"] for row in self.rows), default=0)

    @property
    def results(self):
        """Everything logged but timings, by step and key."""
        pairs = [((r["step"], k), v) for r in self.rows for k, v in r.items() if k != "step"]
        assert len(dict(pairs)) == len(pairs), "a key appears twice for a step"
        return {key: value for key, value in pairs if not key[1].startswith("time/")}

    @property
    def main_metrics(self):
        """The last values of the declared ones, which must all have been logged."""
        declared = yaml.safe_load((self.path / "config.yaml").read_text())["main_metrics"]
        return [self.summary["metrics"][name] for name in declared]

    @property
    def checkpoints(self):
        return sorted(int(each.name) for each in self.path.glob("checkpoints/*"))

    def curve(self, key="train/loss"):
        return np.array([row[key] for row in self.rows if key in row], float)

    def weights(self, kind="model"):
        return load_file(self.path / "export" / f"{kind}.safetensors")


def toy(*overrides, experiment="toy"):
    return [f"--config-dir={PROJECT}", f"+experiment={experiment}", *overrides]


def train(folder, *arguments, expect=0, **options):
    """Trains in `folder`, which is named outright."""
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    command = Command(*arguments, f"run.dir={folder}", cwd=Path(folder).parent, **options)
    return Run(folder, command.wait(expect).output)


def assert_same(run, reference, tolerance=0.0):
    """Logged values, weights and EMA. With no tolerance, bit for bit."""
    found, expected = run.results, reference.results
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if None in (value, found[key]):  # It was not finite.
            assert found[key] is value, (key, found[key], value)
            continue
        assert abs(found[key] - value) <= tolerance * max(1, abs(value)), (key, found[key], value)
    assert_same_weights(run, reference, tolerance)


def assert_same_weights(run, reference, tolerance=0.0):
    for kind in ("model", "ema"):
        if (reference.path / "export" / f"{kind}.safetensors").exists():
            found, expected = run.weights(kind), reference.weights(kind)
            assert found.keys() == expected.keys()
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, 0, tolerance, err_msg=name)


def stranger(*overrides, backend="lightning", project=PROJECT):
    flax = ["backend=jax", "model._target_=stranger_flax.Net"] * (backend == "jax")
    return [f"--config-dir={project}", "+experiment=stranger", *flax, *overrides]
