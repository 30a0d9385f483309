"""Runs a check where JAX and torch have not yet chosen their devices."""

import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def in_a_new_process(check, *arguments):
    """Calls a function of a test file, with arguments that can be written as literals."""
    file = inspect.getfile(check)
    program = (
        f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
        f"runpy.run_path({file!r})[{check.__name__!r}](*{arguments!r})"
    )
    # Tests share a GPU, and JAX would take three quarters of it for the first.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", program], cwd=folder, env=env, check=True)
