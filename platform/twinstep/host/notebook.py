"""Hands what a notebook or a script defines in `__main__` to the processes that train with it.

The code travels in a private temporary file, which an environment variable names. It is never
written to a run folder, so no later command has anything to unpickle.
"""

import contextlib
import dataclasses
import functools
import linecache
import marshal
import os
import pickle
import sys
import tempfile
import types
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle

from twinstep.errors import UsageError
from twinstep.host.code_digest import CodeDigest

PREFIX = "__main__."
_VARIABLE = "TWINSTEP_NOTEBOOK"


def require(target: str) -> Any:
    """Returns the member of `__main__` that a target begins with."""
    _receive()
    name = target.split(".")[1]
    if (found := getattr(sys.modules["__main__"], name, None)) is None:
        raise UsageError(
            f"{target} is defined in a notebook or a script, and this process has no {name}. Use "
            "twinstep.train or twinstep.load_torch after the code that defines it. For a command, "
            "move it to a module, give that module's folder as --config-dir, and override the "
            f"_target_ with MODULE.{name}."
        )
    return found


def defines(target: str) -> bool:
    """Says whether `__main__` defines a target itself, and has not merely imported it."""
    return target.count(".") == 1 and getattr(require(target), "__module__", "") == "__main__"


class Parcel:
    """Holds the targets in `__main__` that a config names, with all that they refer to."""

    def __init__(self, targets: Collection[str]) -> None:
        self._objects = {target.split(".")[1]: require(target) for target in sorted(targets)}
        self._digest = CodeDigest(self._objects)
        self.fingerprint = self._digest.hexadecimal

    @contextlib.contextmanager
    def sent(self) -> Iterator[dict[str, str]]:
        """Yields the environment in which other processes find the objects."""
        namespace = vars(sys.modules["__main__"])
        # Functions that share their globals still do when unpickled, so one of them leads there.
        handle = types.FunctionType((lambda: None).__code__, namespace)
        sources = {file: linecache.getlines(file) for file in self._digest.files}
        with tempfile.NamedTemporaryFile(prefix="twinstep-") as file:
            try:
                _Pickler(file).dump((self._digest.annotated | self._objects, handle, sources))
            except Exception as error:
                raise UsageError(
                    f"{', '.join(self._objects)} cannot be sent to the training process: {error}. "
                    "Every global that the code uses is pickled with it, so open files and "
                    "connections inside the class."
                ) from None
            file.flush()
            yield {_VARIABLE: file.name}


def _reduce_cached(function: Any) -> Any:
    if function.__module__ != "__main__":
        return function.__qualname__
    return functools.lru_cache(**function.cache_parameters()), (function.__wrapped__,)


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    type(functools.cache(print)): _reduce_cached,
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
}
"""Keeps what cloudpickle loses: cached functions, dataclasses' defaults, and code's file names."""


class _Pickler(cloudpickle.Pickler):
    dispatch_table: ClassVar = ChainMap(_REDUCERS, cloudpickle.Pickler.dispatch_table)


@functools.cache
def _receive() -> None:
    if not (path := os.environ.get(_VARIABLE)):
        return
    cloudpickle.Pickler.dispatch_table.update(_REDUCERS)  # A rank pickles for its workers.
    try:
        objects, handle, sources = pickle.loads(Path(path).read_bytes())
    except Exception as error:
        raise UsageError(
            f"The notebook's code cannot be loaded in the training process: {error}. Move what "
            "this names to a module, and give the module's folder as config_dir."
        ) from None
    handle.__globals__.update(objects)
    shared = {name: each for name, each in handle.__globals__.items() if not name.startswith("__")}
    vars(sys.modules["__main__"]).update(shared)
    for file, lines in sources.items():  # A cell has no file, and tracebacks should still quote it.
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
