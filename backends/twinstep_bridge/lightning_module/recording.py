"""Follows what a `training_step` reads and writes in Python, while it is traced."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from twinstep.config.kinds import is_lightning_module
from twinstep_bridge import internals, python_state
from twinstep_bridge.lightning_module.deferred import Later, Logger, Number, Script
from twinstep_bridge.lines import Untraceable

Key = tuple[nn.Module, str]
"""Holds a layer, and the name of one of its attributes."""

_OF_MODULE = ("log", "log_dict", "print")
_OF_METRIC = ("forward", "update", "compute", "reset")
_OF_TRAINER = ("callback_metrics", "logged_metrics", "progress_bar_metrics", "print")
_TENSORS = ("_parameters", "_buffers")
_ABSENT = object()
_AS_TENSOR = "Keep it a tensor, and choose between results with torch.where."
_FUNCTIONAL = "For a loss, use torchmetrics.functional."


class TraceAgain(BaseException):
    """Signals that an attribute has been found which needs other treatment from the start."""


class Surroundings:
    """Knows the objects that a step can reach, and which of their attributes it changes."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.initial = self.attributes()
        self.inputs: list[Key] = []
        """Lists the tensors outside the weights that are inputs of the step, and not constants."""
        self.collectors: set[Key] = set()
        """Holds the lists that the step appends to."""

    def attributes(self) -> dict[Key, Any]:
        layers = self.module.modules()
        return {(each, name): value for each in layers for name, value in vars(each).items()}

    def tensors(self) -> dict[str, Tensor]:
        found = enumerate(vars(layer).get(name) for layer, name in self.inputs)
        return {f"attribute/{n}": each for n, each in found if isinstance(each, Tensor)}


class Recording:
    """Gives a step stand-ins for what changes, and notes which other attributes it relies on."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings, self._module = surroundings, surroundings.module
        self._before = surroundings.attributes()
        self._read: dict[tuple[int, str], tuple[Any, str]] = {}
        self._written: dict[Key, Any] = {}
        self._layers = {id(each): each for each in self._module.modules()}
        self._writers = [e for e in self._layers.values() if is_lightning_module(type(e))]
        self._trainer = self._module.trainer
        schedulers = (each.scheduler for each in self._trainer.lr_scheduler_configs)
        self._optimizers = [*self._trainer.optimizers, *schedulers]

    @contextlib.contextmanager
    def forward(self, script: Script, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        """Surrounds the step. Afterwards, what it has assigned to the module is undone."""
        self._script, self._written, keys = script, {}, enumerate(self._surroundings.inputs)
        self._given = {k: inputs[name] for n, k in keys if (name := f"attribute/{n}") in inputs}
        versions = {key: internals.version(each) for key, each in self._given.items()}
        own = {key: each for key, each in self._before.items() if key[0] in self._writers}
        lengths = {key: len(each) for key, each in own.items() if type(each) is list}
        calls = _Calls(script)
        try:
            with self.following(), calls, internals.intercepting_tolist(calls.put_off):
                yield
            grown = {key for key, length in lengths.items() if len(own[key]) > length}
        except Untraceable as error:
            # A real list cannot be extended by values that come later, so it fails before it grows.
            grown = {key for key in lengths if f"self.{key[1]}.extend(" in str(error)}
            if not (grown := grown - self._surroundings.collectors):
                raise
        if grown:
            self._surroundings.collectors |= grown
            raise TraceAgain
        changed = {k: t for k, t in self._given.items() if internals.version(t) != versions[k]}
        self._written = changed | self._written

    def defer_assignments(self) -> None:
        if assignments := [(*key, value) for key, value in self._written.items()]:
            self._script.call(lambda: _assign, assignments)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Intercepts attributes. The backward pass needs that too, since it may read them."""
        usual = nn.Module.__setattr__

        def read(owner: Any, name: str) -> Any:
            if (key := (id(owner), name)) in assigned:
                return assigned[key]
            try:
                value = object.__getattribute__(owner, name)
            except AttributeError:
                self._rely_on(owner, name)  # A hook may yet create it.
                raise
            return self._stand_in(owner, name, value)

        def write(owner: nn.Module, name: str, value: Any) -> None:
            if owner in self._writers and _is_plain_attribute(owner, name, value):
                self._written[owner, name] = assigned[id(owner), name] = value
            else:
                usual(owner, name, value)

        assigned = {(id(owner), name): value for (owner, name), value in self._written.items()}
        with contextlib.ExitStack() as stack:
            for kind in {nn.Module, *map(type, (self._trainer, *self._optimizers))}:
                stack.enter_context(mock.patch.object(kind, "__getattribute__", read))
            stack.enter_context(mock.patch.object(nn.Module, "__setattr__", write))
            yield

    def _rely_on(self, owner: Any, name: str) -> None:
        if name not in _TENSORS and (id(owner) in self._layers or owner is self._trainer):
            self._read[id(owner), name] = owner, name

    def _stand_in(self, owner: Any, name: str, value: Any) -> Any:
        script = self._script

        def fetch() -> Any:
            return object.__getattribute__(owner, name)

        if name.startswith("__"):
            return value
        if owner is self._trainer:
            if name in ("global_step", "current_epoch"):
                return script.followed(fetch)
            if name in _OF_TRAINER:
                return Later(script, fetch, f"self.trainer.{name}")
            if name == "logger":
                return value and Logger(script, fetch, "an answer of self.logger")
        elif any(owner is each for each in self._optimizers):
            if name in ("step", "zero_grad", "state"):
                return Later(script, fetch, f"the optimizer's {name}")
            is_plain = name in vars(owner) and type(value) in (int, float, list)
            return script.followed(fetch) if is_plain else value
        elif id(owner) not in self._layers:
            return value
        elif isinstance(owner, Metric | MetricCollection):
            is_state = name in internals.states_of_metric(vars(owner))
            is_asked = name in _OF_METRIC or (is_state and _is_users_call())
            return Later(script, fetch, "a metric's value", _FUNCTIONAL) if is_asked else value
        elif name in _OF_MODULE and owner in self._writers:
            return Later(script, fetch, f"the result of self.{name}")
        elif (stand_in := self._of_attribute((owner, name), value, fetch)) is not None:
            return stand_in
        self._rely_on(owner, name)
        return value

    def _of_attribute(self, key: Key, value: Any, fetch: Any) -> Any:
        """Returns the stand-in for an attribute as it was before the step, if it needs one."""
        surroundings, initial = self._surroundings, self._surroundings.initial.get(key)
        if key not in self._before or self._before[key] is not value:
            return None
        if key in surroundings.collectors:
            way_out = "A list that the step appends to can be read in hooks."
            return Later(self._script, fetch, f"the contents of self.{key[1]}", way_out)
        if isinstance(value, Tensor) and (key[0] in self._writers or value is not initial):
            if key not in surroundings.inputs:
                surroundings.inputs.append(key)
                raise TraceAgain
            return self._given[key]
        # The rule looks only at the present state, so a resumed run compiles the same step.
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and not (type(initial) is type(value) and initial == value):
            return self._script.followed(fetch)
        return None

    def relied_on(self) -> dict[Any, Any]:
        """Describes the present values of all that the trace has as constants."""
        outlines: dict[int, Any] = {id(_ABSENT): None}
        found = python_state.outline_of_shared(self._module, list(map(type, self._writers)))
        for key, (owner, name) in self._read.items():
            if id(value := vars(owner).get(name, _ABSENT)) not in outlines:
                is_table = name in internals.BOOKKEEPING and isinstance(value, dict)
                outline = dict(value) if is_table else python_state.outline(value)
                outlines[id(value)] = outline or [value]  # A function has no parts to compare.
            found[key] = outlines[id(value)]
        return found


def _is_plain_attribute(owner: nn.Module, name: str, value: Any) -> bool:
    tables = (vars(owner)[each] for each in (*_TENSORS, "_modules"))
    is_registered = isinstance(value, nn.Module | nn.Parameter) or any(name in t for t in tables)
    return not is_registered and not isinstance(getattr(type(owner), name, None), property)


def _assign(assignments: list[tuple[nn.Module, str, Any]]) -> None:
    for each in assignments:
        setattr(*each)


def _is_users_call() -> bool:
    """Says whether the code that reads an attribute is outside torchmetrics."""
    names = (each.f_globals.get("__name__") for each in _callers())
    return not next(each for each in names if each != __name__).startswith("torchmetrics")


def _callers() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


class _Calls(TorchFunctionMode):
    """Puts off the `.item()` of a `LightningModule`'s own methods, and makes numbers tensors."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._script = script

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("tensor", "as_tensor") and args and isinstance(args[0], Number):
            number = args[0].as_tensor()
            return number.to(kwargs.get("dtype") or number.dtype, copy=True)
        if name in ("item", "tolist", "numpy"):
            return self.put_off(func, *args, **kwargs)
        return func(*args, **kwargs)

    def put_off(self, method: Any, tensor: Tensor, **options: Any) -> Any:
        if not _is_modules_call():
            return method(tensor, **options)
        real, name = self._script.fetcher(tensor), method.__name__
        what = f"the result of .{name}()"
        return Later(self._script, lambda: getattr(real(), name)(**options), what, _AS_TENSOR)


def _is_modules_call() -> bool:
    between = "__torch_function__", "intercepted", "<dictcomp>", "<listcomp>"
    frames = (each for each in _callers() if each.f_globals.get("__name__") != __name__)
    caller = next(each for each in frames if each.f_code.co_name not in between)
    return is_lightning_module(type(caller.f_locals.get("self")))
