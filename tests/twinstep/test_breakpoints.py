"""`breakpoint()` in a user's code, at a terminal, through a pipe, and with neither."""

import contextlib
import os
import pty
import subprocess
import sys
import threading
import time

import pytest

from commands import Command, stranger, wait_until

STOPPING = "model._target_=stopping.Net"


class Terminal:
    """Runs a command on a pseudo-terminal, and types at it."""

    def __init__(self, *arguments, cwd):
        self._near, far = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "twinstep", *arguments],
            cwd=cwd,
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), far),
        )
        os.close(far)
        self.screen = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while more := os.read(self._near, 4096):
                self.screen += more

    def wait_for_prompt(self):
        wait_until(lambda: self.screen.endswith(b"(Pdb) ") or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.screen.decode()

    def type(self, keys):
        self.wait_for_prompt()
        seen = len(self.screen)
        os.write(self._near, keys)
        wait_until(lambda: b"\n" in self.screen[seen:], 60)

    def end(self):
        status = self.process.wait(120)
        self._reader.join(30)
        return status, self.screen.decode()

    def close(self):
        self.process.kill()
        os.close(self._near)


@pytest.mark.system
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_prompt_is_left_alone_and_edits_lines(tmp_path, ranks):
    words = stranger(STOPPING, f"backend.devices={ranks}", "run.stall_minutes=0.05")
    with contextlib.closing(Terminal(*words, cwd=tmp_path)) as terminal:
        terminal.wait_for_prompt()
        before = terminal.screen
        time.sleep(4.5)
        assert terminal.screen == before
        terminal.type(b"answer + 1000\x01p \n")  # Ctrl-A goes to the start of the line.
        terminal.type(b"c\n" if ranks == 1 else b"q\n")
        status, screen = terminal.end()
    assert "1042" in screen and "Traceback" not in screen
    if ranks == 1:
        assert status == 0 and "Finished at step 12" in screen
    else:
        assert (
            status == 1 and "The debugger was quit" in screen and "all ranks but rank 0" in screen
        )


def piped(text, *arguments, cwd):
    command = [sys.executable, "-m", "twinstep", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 300}
    return subprocess.run(command, input=text, text=True, cwd=cwd, check=False, **options).stdout


@pytest.mark.system
def test_a_dataset_stops_and_takes_piped_commands(tmp_path):
    words = stranger("dataset._target_=stopping.Rows")
    output = piped("p answer\nc\np answer + 1\nq\n", *words, cwd=tmp_path)
    assert "(Pdb) 42" in output and "(Pdb) 43" in output
    assert "The debugger was quit" in output and "Traceback" not in output


@pytest.mark.system
def test_jax_says_how_to_see_values(tmp_path):
    (tmp_path / "traced.py").write_text(
        "import stranger_flax\n"
        "class Net(stranger_flax.Net):\n"
        "    def guess(self, x):\n"
        "        breakpoint()\n"
        "        return super().guess(x)\n"
    )
    words = f"--config-dir={tmp_path}", "model._target_=traced.Net"
    output = piped("p x.shape\n", *stranger(*words, backend="jax"), cwd=tmp_path)
    assert "(Pdb) (16, 4)" in output and "backend.compile=false" in output
    assert "its input ended" in output and "Traceback" not in output


@pytest.mark.system
def test_without_a_terminal_it_is_skipped_with_the_reason(twinstep):
    words = STOPPING, "dataset._target_=stopping.Rows", "dataset.workers=1"
    output = twinstep("-m", *stranger(*words))
    assert output.count("this run has no terminal") == 1 and "(stopping.py:13)" in output
    assert output.count("add dataset.workers=0") == 1 and "Finished at step 12" in output


@pytest.mark.parametrize("choice", ["0", "stopping.other_debugger"])
@pytest.mark.system
def test_pythonbreakpoint_chooses_the_debugger(tmp_path, choice):
    command = Command(*stranger(STOPPING), cwd=tmp_path, env={"PYTHONBREAKPOINT": choice})
    output = command.wait().output
    assert ("The other debugger" in output) == (choice != "0")
    assert "breakpoint()" not in output
