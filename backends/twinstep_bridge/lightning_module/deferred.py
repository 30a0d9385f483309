"""Stands in, while a step is traced, for Python values that differ from step to step."""

import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from twinstep_bridge import internals
from twinstep_bridge.lightning_module.skeleton import Skeleton
from twinstep_bridge.lines import Line, current_line, untraceable

Fetch = Callable[[], Any]
"""Returns what a value is at the time of the call."""

MOST_NUMBERS = 64
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TAKING_TENSORS = frozenset((*_ARITHMETIC, *_COMPARISONS, "div", "rsub", "rdiv", "rpow", "lerp"))


class Script:
    """Collects what a step does on the host, so that this can be done again after each step."""

    def __init__(self, whole_numbers: Tensor, fractions: Tensor) -> None:
        """Takes the inputs through which Python's numbers reach the traced step."""
        self._vectors = whole_numbers, fractions
        self._sources: tuple[list[Fetch], list[Fetch]] = [], []
        self._assumptions: list[tuple[Fetch, Any, Line | None]] = []
        self._calls: list[Fetch] = []
        self._results: list[Any] = []
        self._values: list[Tensor] = []
        self.outputs: list[Tensor] = []
        """Lists the traced tensors that the host needs."""

    def assume(self, fetch: Fetch) -> Any:
        """Returns a value, and notes that the trace holds only for as long as that is the same."""
        self._assumptions.append((fetch, value := fetch(), current_line()))
        return value

    def broken_assumption(self) -> str | None:
        return next((f"at {at}" for fetch, was, at in self._assumptions if fetch() != was), None)

    def followed(self, fetch: Fetch) -> Any:
        """Returns a value, with a `Number` for each number in it."""
        if issubclass(kind := self.assume(lambda: type(fetch())), bool):
            return self.assume(fetch)
        if issubclass(kind, int | float):
            return Number(self, fetch)
        if kind in (list, tuple):
            places = range(self.assume(lambda: len(fetch())))
            return kind(self.followed(lambda n=n: fetch()[n]) for n in places)  # type: ignore[misc]
        if kind is dict:
            return _Entries(self, fetch)
        if issubclass(kind, Tensor):
            return Later(self, fetch, "a tensor of the optimizer")
        return self.assume(fetch)

    def as_input(self, fetch: Fetch) -> Tensor:
        kind = not self.assume(lambda: isinstance(fetch(), int) and abs(fetch()) < 2**31)
        if len(sources := self._sources[kind]) == MOST_NUMBERS:
            raise untraceable(
                f"computes with changing Python numbers more than {MOST_NUMBERS} times in a step",
                "Keep them in a buffer, and fill that in on_train_batch_start.",
            )
        sources.append(fetch)
        return self._vectors[kind][len(sources) - 1]

    def numbers(self) -> list[np.ndarray]:
        """Returns this step's values of the two inputs."""
        vectors = [np.zeros(MOST_NUMBERS, kind) for kind in (np.int32, np.float32)]
        for vector, sources in zip(vectors, self._sources, strict=True):
            vector[: len(sources)] = [fetch() for fetch in sources]
        return vectors

    def fetcher(self, value: Any) -> Fetch:
        """Returns what makes a value again, around the real tensors of a later step."""
        skeleton = Skeleton(value, lambda each: isinstance(each, Later | Tensor))
        parts = [self._of_leaf(each) for each in skeleton.leaves]
        return lambda: skeleton.filled([fetch() for fetch in parts])

    def _of_leaf(self, leaf: Any) -> Fetch:
        if isinstance(leaf, Later):
            return leaf.fetch
        number, dtype = len(self.outputs), leaf.dtype
        self.outputs.append(leaf.detach().clone())
        return lambda: self._values[number].to(dtype)

    def call(self, function: Fetch, *arguments: Any, **named: Any) -> Fetch:
        """Notes a call to be made after each step, and returns what fetches its result."""
        given, number = self.fetcher((arguments, named)), len(self._calls)

        def make() -> Any:
            arguments, named = given()
            return function()(*arguments, **named)

        self._calls.append(make)
        return lambda: self._results[number]

    def replay(self, values: list[Tensor]) -> None:
        """Makes the noted calls, given the values that `outputs` had in a step."""
        self._values, self._results = values, []
        for make in self._calls:
            self._results.append(make())


class Later:
    """Stands for a value that the host has only after the step. It can be logged or stored."""

    def __init__(self, script: Script, fetch: Fetch, what: str, way_out: str = "") -> None:
        self._script, self.fetch, self._what, self._way_out = script, fetch, what, way_out

    def derived(self, fetch: Fetch) -> "Later":
        return Later(self._script, fetch, self._what, self._way_out)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise untraceable(
            f"needs {self._what} within training_step",
            f"It can only be logged or stored there. {self._way_out or 'Use on_train_batch_end.'}",
        )

    def combined(self, operation: Any, *operands: Any) -> Any:
        if any(isinstance(each, Tensor) for each in operands):
            self.refuse()
        given = self._script.fetcher(operands)
        return self.derived(lambda: operation(*given()))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.derived(lambda: getattr(self.fetch(), name))

    def __getitem__(self, key: Any) -> Any:
        return self.combined(operator.getitem, self, key)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.derived(self._script.call(self.fetch, *arguments, **named))

    def __neg__(self) -> Any:
        return self.combined(operator.neg, self)

    def __abs__(self) -> Any:
        return self.combined(abs, self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.combined(round, self, digits)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")

        def replaced(each: Later, in_arithmetic: bool) -> Any:
            if not isinstance(each, Number):
                each.refuse()
            return each.as_tensor() if in_arithmetic else each.assumed()

        is_arithmetic = name in _TAKING_TENSORS or name.removeprefix("i") in _ARITHMETIC
        args = internals.map_leaves(Later, lambda each: replaced(each, is_arithmetic), args)
        return func(
            *args, **internals.map_leaves(Later, lambda e: replaced(e, False), kwargs or {})
        )

    __bool__ = __float__ = __int__ = __index__ = __iter__ = __len__ = __array__ = refuse
    __format__ = __str__ = __hash__ = __setitem__ = refuse


class Logger(Later):
    """Stands for `self.logger`. Its class is known, and its methods are called after the step."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.fetch())

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


class Number(Later):
    """Stands for a number that is known before the step, such as `batch_idx`.

    In arithmetic with a tensor it is an input of the step. Wherever Python needs its value, as in
    a branch, the trace holds only for that outcome.
    """

    def __init__(self, script: Script, fetch: Fetch) -> None:
        super().__init__(script, fetch, "a changing number")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.fetch())

    def as_tensor(self) -> Tensor:
        return self._script.as_input(self.fetch)

    def assumed(self, change: Callable[[Any], Any] = lambda value: value) -> Any:
        return self._script.assume(lambda: change(self.fetch()))

    def combined(self, operation: Any, *operands: Any) -> Any:
        if later := [e for e in operands if isinstance(e, Later) and not isinstance(e, Number)]:
            return later[0].combined(operation, *operands)
        if any(isinstance(each, Tensor) for each in operands):
            return operation(*(e.as_tensor() if isinstance(e, Number) else e for e in operands))

        def fetch() -> Any:
            return operation(*(e.fetch() if isinstance(e, Number) else e for e in operands))

        is_number = type(value := fetch()) is not bool and isinstance(value, int | float)
        return Number(self._script, fetch) if is_number else self._script.assume(fetch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.assumed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:  # type: ignore[override]
        return np.array(self.assumed(), dtype)

    def __format__(self, specification: str) -> str:  # type: ignore[override]
        return format(self.assumed(), specification)


def _define_operators() -> None:
    def forward(operation: Any) -> Any:
        return lambda self, other: self.combined(operation, self, other)

    def reflected(operation: Any) -> Any:
        return lambda self, other: self.combined(operation, other, self)

    def converting(change: Any) -> Any:
        return lambda self: self.assumed(change)

    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(Later, f"__{name}__", forward(getattr(operator, name)))
    for name in _ARITHMETIC:
        setattr(Later, f"__r{name}__", reflected(getattr(operator, name)))
    for change in (bool, int, float, str, repr, hash, operator.index):
        setattr(Number, f"__{change.__name__}__", converting(change))


_define_operators()


class _Entries(MutableMapping[str, Any]):
    """Stands for a dictionary whose entries change, such as an optimizer's group."""

    def __init__(self, script: Script, fetch: Fetch) -> None:
        self._script, self._fetch, self._written = script, fetch, dict[str, Any]()

    def __getitem__(self, key: str) -> Any:
        if key in self._written:
            return self._written[key]
        return self._script.followed(lambda: self._fetch()[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._written[key] = value
        self._script.call(lambda: self._fetch().__setitem__, key, value)

    def __delitem__(self, key: str) -> None:
        raise untraceable(f"removes the optimizer's {key!r}", "Do that in a hook.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._script.assume(lambda: list(self._fetch())))

    def __len__(self) -> int:
        return len(list(self))
