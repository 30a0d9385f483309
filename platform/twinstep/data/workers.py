"""Runs worker processes that compute batches on request.

Grain's own workers each import JAX, and leave their shared memory behind when a job is killed.
These workers talk over sockets, so they leave nothing behind when the rank ends.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from twinstep.contracts.signals import die_with_parent, signals_held
from twinstep.errors import RunError, UsageError
from twinstep.host.origins import keep_original_paths

_ADVICE = (
    "Each worker holds its own copy of the dataset. Lower dataset.workers, or on SLURM raise "
    "hydra.launcher.mem_gb."
)
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from twinstep.data.workers import serve; serve(*map(int, sys.argv[1:3]))"
)


@contextlib.contextmanager
def in_workers(reader: object, count: int) -> Iterator["Workers"]:
    """Starts `count` workers, each with a copy of `reader`.

    If it has a method `enter_worker`, that is first called with the worker's number and `count`.
    """
    try:
        pickled = cloudpickle.dumps(reader)
    except Exception as error:
        raise UsageError(
            f"dataset.workers={count} needs a dataset and a model definition that can be pickled "
            f"({error}). Open files when they are first read, or use dataset.workers=0."
        ) from None
    with contextlib.ExitStack() as stack:
        started = (Worker((pickled, number, count)) for number in range(count))
        yield Workers([stack.enter_context(contextlib.closing(each)) for each in started])


class Workers:
    def __init__(self, members: list["Worker"]) -> None:
        self.members = members
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in members:
            self._idle.put(worker)

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method in an idle worker. As many threads as workers can do so at once."""
        worker = self._idle.get()
        try:
            return worker.call(method, *arguments)
        finally:
            self._idle.put(worker)


class Worker:
    def __init__(self, greeting: tuple[bytes, int, int]) -> None:
        self._unsent, self._busy = [greeting], threading.Lock()
        self._socket, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), str(os.getpid()), *sys.path]
        # SLURM and the terminal signal every process, but workers must last until the rank saves.
        with theirs, signals_held():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns what a method of this worker's reader returns."""
        try:
            with self._busy:
                if self._unsent:
                    _send(self._socket, self._unsent.pop())
                _send(self._socket, (method, *arguments))
                answer, warned = _receive(self._socket)
        except (EOFError, OSError):
            if (status := self._process.wait()) == -signal.SIGKILL:
                raise RunError(
                    f"A loader worker was killed, perhaps for memory. {_ADVICE}"
                ) from None
            raise RunError(
                f"A loader worker ended with status {status}. See the rank's log."
            ) from None
        for message, filename, line in warned:
            warnings.showwarning(message, UserWarning, filename, line)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with self._busy:
            self._socket.close()


def serve(descriptor: int, rank_pid: int) -> None:
    die_with_parent(rank_pid)
    keep_original_paths()
    with socket.socket(fileno=descriptor) as rank, contextlib.suppress(EOFError, ConnectionError):
        warned: list[tuple[str, str, int]] = []
        warnings.showwarning = lambda text, _, file, line, *__: warned.append(
            (str(text), file, line)
        )
        pickled, number, count = _receive(rank)
        reader, pickled = pickle.loads(pickled), None
        failure = hasattr(reader, "enter_worker") and _answer(reader, "enter_worker", number, count)
        while True:
            request = _receive(rank)
            _send(rank, (failure or _answer(reader, *request), warned))
            warned.clear()


def _answer(reader: object, method: str, *arguments: Any) -> Any:
    try:
        return getattr(reader, method)(*arguments)
    except (UsageError, RunError) as error:
        return error
    except MemoryError as error:
        return RunError(f"A loader worker ran out of memory: {error}. {_ADVICE}")
    except (
        Exception,
        SystemExit,
    ) as error:  # Not every exception survives pickling, and no traceback does.
        failure = RuntimeError(f"{type(error).__name__} in a loader worker: {error}")
        failure.add_note(traceback.format_exc())
        return failure


def _send(to: socket.socket, value: object) -> None:
    """Sends a value with its arrays outside the pickle, so that neither side copies them."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    pieces = [memoryview(pickled), *(array.raw() for array in arrays)]
    to.sendall(np.array([len(pieces), *map(len, pieces)], np.int64).data)
    for piece in pieces:
        to.sendall(piece)


def _receive(sender: socket.socket) -> Any:
    (count,) = _read(sender, 8).view(np.int64)
    pickled, *arrays = (_read(sender, size) for size in _read(sender, 8 * count).view(np.int64))
    return pickle.loads(pickled.data, buffers=arrays)


def _read(sender: socket.socket, size: int) -> np.ndarray:
    content, filled = np.empty(size, np.uint8), 0
    while filled < size:
        # One call reads it all: each return would wait for the GIL, which the training step holds.
        if not (got := sender.recv_into(content[filled:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += got
    return content
