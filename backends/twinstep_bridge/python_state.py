"""Finds the state that a module keeps in Python, and that a trace would therefore freeze."""

import argparse
import collections
import contextlib
import copy
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from twinstep.contracts import seeding
from twinstep_bridge import internals
from twinstep_bridge.dtypes import as_array
from twinstep_bridge.lines import is_library, line_that_changes, untraceable
from twinstep_bridge.watching import Operation, Watcher

Snapshot = dict[str, Any]
"""Holds a comparable stand-in for each value, by its path."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (list, dict, set, collections.deque)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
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
    return (
        [value] * callable(value)
        + leaves
        + [
            (internals.version(each), as_array(each.detach().flatten()[:_MOST_ITEMS]).tobytes())
            for each in held
            if not isinstance(each, nn.Parameter)
        ]
    )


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
    module: nn.Module,
    before: Snapshot,
    call: Callable[[bool], object],
    watcher: Watcher,
    passes: tuple[list[Operation], list[Operation]],
) -> None:
    """Comes after a traced call, whose two `passes` had those operations, and makes it again.

    A cache, or a tensor that is only kept to be looked at, then makes no difference, and anything
    else does. `call` is told whether to make the backward pass too.
    """
    after, start = snapshot(module), len(watcher.operations)
    changed = _differences(before, after)
    made = {id(e) for each in watcher.operations for e in internals.tensors_in(each.result)}
    settled = _spelt(after, changed, watcher)
    call(bool(changed))
    ours, theirs = passes[0] + (passes[1] if changed else []), watcher.operations[start:]
    again = _spelt(snapshot(module) if changed else {}, changed, watcher)
    read = {id(e) for each in theirs for e in internals.tensors_in(each.arguments)}
    for path in changed:
        is_read = isinstance(value := after.get(path), _Held) and id(value.tensor) in made & read
        if is_read or again[path] != settled[path]:
            raise _refusal(module, path, lambda: call(True))
    if not (different := _first_difference(ours, theirs)):
        return
    if changed:
        raise untraceable(
            f"does something else once it has set {changed[0]}",
            "Do that work in __init__, or keep a flag in a buffer and choose with torch.where.",
            different.line,
        )
    raise untraceable(
        "computes with a Python value that changes from one call to the next",
        "Keep a counter in a buffer, and draw random numbers with torch.",
        different.line,
    )


def refuse_aliases(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Refuses a plain tensor that shares the memory of one of `tensors`, and so follows it."""
    real = {name: each for name, each in tensors.items() if each.numel() and not each.is_meta}
    owners = {internals.storage_id(each): name for name, each in real.items()}
    # A hook such as spectral_norm's replaces its attribute before each call.
    replaced = {
        f"{path}.{getattr(hook, 'name', '')}"
        for path, layer in module.named_modules(prefix="self")
        for hook in internals.hooks_of(layer)
    }
    for path, value in snapshot(module).items():
        tensor = value.tensor if isinstance(value, _Held) and path not in replaced else None
        name = type(tensor) is Tensor and owners.get(internals.storage_id(tensor))
        if name and tensor is not real[name]:
            kind = "parameter" if isinstance(real[name], nn.Parameter) else "buffer"
            raise untraceable(
                f"keeps in {path} a view of its {kind} {name}", "Take the view in each call."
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


def _first_difference(ours: list[Operation], theirs: list[Operation]) -> Operation | None:
    for one, other in itertools.zip_longest(ours, theirs):
        if not (one and other) or (one.operator, one.constants) != (
            other.operator,
            other.constants,
        ):
            return one or other
    return None


def _spelt(found: Snapshot, paths: list[str], watcher: Watcher) -> Snapshot:
    """Picks some paths, and replaces each tensor by what is known of its value."""
    picked = {path: found.get(path) for path in paths}
    return {
        path: watcher.known.spelt(each.tensor) if isinstance(each, _Held) else each
        for path, each in picked.items()
    }


def _differences(before: Snapshot, after: Snapshot) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _roots(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the layers' attributes, and for a user's class its own and its file's variables."""
    classes = {}
    for path, layer in module.named_modules(prefix="self"):
        own = {k: v for k, v in vars(layer).items() if k not in internals.BOOKKEEPING}
        yield from ((f"{path}.{k}", v) for k, v in (own | internals.unsaved_buffers(layer)).items())
        yield from ((f"{path}'s hook {n}", v) for n, v in enumerate(internals.hooks_of(layer)))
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
        # A subclass's own methods may do anything: those of transformers import every model.
        items: Any = dict.items(value) if isinstance(value, dict) else value
        yield path, len(items)
        pairs = items if isinstance(value, dict) else enumerate(items)
        for key, each in pairs if depth and len(items) <= _MOST_ITEMS else ():
            yield from _leaves(f"{path}[{key!r}]", each, depth - 1)
    elif isinstance(value, itertools.count):
        yield path, repr(value)
    elif depth:
        for name, each in _attributes(value).items():
            yield from _leaves(f"{path}.{name}", each, depth - 1)


def _attributes(value: Any) -> Mapping[str, Any]:
    """Returns what an object, a class or a function of the user's can keep from call to call."""
    if isinstance(value, types.FunctionType | type):
        if is_library(value.__module__ or ""):
            return {}
        return {k: v for k, v in vars(value).items() if not k.startswith("__")} | _closure(value)
    is_users = isinstance(value, _RECORDS) or not is_library(type(value).__module__)
    if isinstance(value, nn.Module | types.ModuleType) or not is_users:
        return {}
    slots = (k for k, v in vars(type(value)).items() if inspect.ismemberdescriptor(v))
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return found | getattr(value, "__dict__", {})


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[function.__code__.co_freevars[number]] = cell.cell_contents
    return found


def _of_generator(state: Any) -> str:
    with np.printoptions(threshold=10_000):
        return repr(state.numpy().tobytes() if isinstance(state, Tensor) else state)
