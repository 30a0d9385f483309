"""The script for a GPU machine without a network, as far as it can run without a GPU."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from commands import CHECKOUT

pytestmark = pytest.mark.system


@pytest.fixture
def script(tmp_path):
    def call(*arguments, **env):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | env
        command = [CHECKOUT / "tests/system/offline-gpu", tmp_path, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    return call


def test_the_parts_hold_every_benchmark_and_every_systems_tests(script):
    parts = [shlex.split(line)[1:] for line in script("parts").stdout.splitlines()]
    offered = script("bench", "nothing").stderr.partition("Choose from: ")[2].strip(".\n")
    assert {part[1].split(":")[0] for part in parts if part[0] == "bench"} == {*offered.split(", ")}
    chosen = " or ".join(f"({part[2]})" for part in parts if part[0] == "tests")
    left_out = script("tests", "-n0", "--co", "-k", f"not ({chosen})", "tests/system/test_gpu.py")
    assert left_out.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, left_out.stdout


def test_a_part_ends_at_its_limit(script):
    ended = script("part", "7", PART_SECONDS="1")
    assert ended.returncode == 124 and "The time is up" in ended.stderr
    assert script("part", "99").returncode == 2
