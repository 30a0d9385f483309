"""Finds the state that a module keeps in Python, and that a trace would therefore freeze."""

import collections
import contextlib
import copy
import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from twinstep.contracts import seeding
from twinstep_bridge import internals
from twinstep_bridge.dtypes import as_array
from twinstep_bridge.lines import Line, is_library, line_that_changes, untraceable
from twinstep_bridge.watching import Operation, Watcher

Snapshot = dict[str, Any]
"""Holds a comparable stand-in for each value, by its path."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (list, dict, set, collections.deque)
_DEPTH, _MOST_ITEMS = 3, 256
_RANDOM = "Python's random", "NumPy's random"
_OF_GENERATOR = "'s state"


class _Held:
    """Stands for a tensor, and keeps it alive so that no other takes its id."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and other.tensor is self.tensor


def snapshot(module: nn.Module) -> Snapshot:
    found = {_RANDOM[0]: random.getstate(), _RANDOM[1]: _of_generator(np.random.get_state())}
    for path, value in _roots(module):
        found.update(_leaves(path, value, _DEPTH))
    return found


def outline(value: Any) -> list[Any]:
    """Returns something comparable that changes with a value, also if a tensor in it is written."""
    leaves = list(_leaves("", value, _DEPTH))
    held = (each.tensor for _, each in leaves if isinstance(each, _Held))
    return leaves + [
        (internals.version(each), as_array(each.detach().flatten()[:_MOST_ITEMS]).tobytes())
        for each in held
        if not isinstance(each, nn.Parameter)
    ]


def outline_of_shared(module: nn.Module, classes: Iterable[type]) -> dict[Any, Any]:
    """Outlines a module's unsaved buffers, and the variables of some classes and of their files."""
    found = dict(_variables(each for kind in classes for each in kind.__mro__))
    for path, layer in module.named_modules(prefix="self"):
        found |= {f"{path}.{name}": v for name, v in internals.unsaved_buffers(layer).items()}
    return {
        # A large array is a dataset, and would take long to hash.
        path: id(value) if isinstance(value, np.ndarray) and value.size > 2**16 else outline(value)
        for path, value in found.items()
        if not callable(value)
    }


def refuse_frozen_state(
    module: nn.Module, before: Snapshot, call: Callable[[], object], watcher: Watcher, first: int
) -> None:
    """Comes after a traced call, whose forward pass had `first` operations.

    If it changed anything, it is made again. A cache, or a tensor that is only kept to be looked
    at, then makes no difference, and anything else does.
    """
    after = snapshot(module)
    if not (changed := _differences(before, after)):
        return
    made = {id(e) for each in watcher.operations for e in internals.tensors_in(each.result)}
    start = len(watcher.operations)
    call()
    again = snapshot(module)
    ours, theirs = watcher.operations[:first], watcher.operations[start:]
    read = {id(e) for each in theirs for e in internals.tensors_in(each.arguments)}
    for path in changed:
        value = after.get(path)
        if isinstance(value, _Held):
            is_frozen = id(value.tensor) in made & read
        else:
            is_frozen = again.get(path) != value
        if is_frozen:
            raise _refusal(module, path, call)
    if [each.operator for each in ours] != [each.operator for each in theirs]:
        raise untraceable(
            f"does something else once it has set {changed[0]}",
            "Do that work in __init__, or keep a flag in a buffer and choose with torch.where.",
            _first_difference(ours, theirs),
        )


def refuse_aliases(module: nn.Module) -> None:
    """Refuses a plain tensor that shares a parameter's memory, and so would follow it in torch."""
    real = {name: each for name, each in module.named_parameters() if not each.is_meta}
    owners = {internals.storage_id(each): name for name, each in real.items() if each.numel()}
    for path, value in snapshot(module).items():
        is_plain = isinstance(value, _Held) and type(value.tensor) is Tensor
        if is_plain and (name := owners.get(internals.storage_id(value.tensor))):
            raise untraceable(
                f"keeps in {path} a view of its parameter {name}", "Take the view in each call."
            )


@contextlib.contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Puts the layers' attributes back afterwards, so that no fake tensor stays in them."""
    holders: list[Any] = [vars(layer) for layer in module.modules()]
    holders += [v for each in holders for v in each.values() if type(v) in _CONTAINERS]
    contents = [copy.copy(each) for each in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(content)


def _refusal(module: nn.Module, path: str, call: Callable[[], object]) -> Exception:
    line = line_that_changes(lambda: snapshot(module).get(path), call)
    if path in _RANDOM or path.endswith(_OF_GENERATOR):
        what = f"draws from {path.removesuffix(_OF_GENERATOR)}"
        return untraceable(what, "Draw with torch, or in the dataset.", line)
    return untraceable(
        f"carries {path} from one step to the next in Python",
        "Keep it in a buffer, with register_buffer. For a schedule, use a knob.",
        line,
    )


def _first_difference(ours: list[Operation], theirs: list[Operation]) -> Line | None:
    pairs = itertools.zip_longest(ours, theirs)
    return next((a or b).line for a, b in pairs if not (a and b and a.operator == b.operator))


def _differences(before: Snapshot, after: Snapshot) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _roots(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the layers' attributes, and for a user's class its own and its file's variables."""
    classes = {}
    for path, layer in module.named_modules(prefix="self"):
        own = {k: v for k, v in vars(layer).items() if k not in internals.BOOKKEEPING}
        yield from ((f"{path}.{k}", v) for k, v in (own | internals.unsaved_buffers(layer)).items())
        classes.update(dict.fromkeys(type(layer).__mro__))
    yield from _variables(classes)


def _variables(classes: Iterable[type]) -> Iterator[tuple[str, Any]]:
    for kind in (each for each in classes if not is_library(each.__module__)):
        file = getattr(inspect.getmodule(kind), "__dict__", {})
        for prefix, variables in {f"{kind.__name__}.": vars(kind), "": file}.items():
            yield from ((prefix + k, v) for k, v in variables.items() if not k.startswith("__"))


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _SCALARS):
        yield path, repr(value)  # NaN would differ from itself.
    elif isinstance(value, Tensor):
        yield path, _Held(value)
    elif isinstance(value, np.ndarray):
        yield path, hash(value.tobytes())
    elif seeding.is_generator(value):
        with internals.plain_tensors():
            state = _of_generator(seeding.state_of(value))
        yield path + _OF_GENERATOR, state
    elif isinstance(value, (*_CONTAINERS, tuple)):
        yield path, len(value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, each in items if depth and len(value) <= _MOST_ITEMS else ():
            yield from _leaves(f"{path}[{key!r}]", each, depth - 1)
    elif depth and not callable(value) and not is_library(type(value).__module__):
        for name, each in getattr(value, "__dict__", {}).items():
            yield from _leaves(f"{path}.{name}", each, depth - 1)


def _of_generator(state: Any) -> str:
    with np.printoptions(threshold=10_000):
        return repr(state.numpy().tobytes() if isinstance(state, Tensor) else state)
