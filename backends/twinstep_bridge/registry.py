"""Holds the table that says how each of torch's operators is computed in JAX."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from twinstep.errors import UsageError
from twinstep_bridge.internals import OpOverload, OpOverloadPacket

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

_OURS: dict[Any, Callable[..., Any]] = {}
_USERS: dict[Any, Callable[..., Any]] = {}


def register(*operators: Any) -> Callable[[Lowering], Lowering]:
    """Makes a JAX function stand for operators, such as `torch.ops.aten.erfcx.default`.

    It is a decorator. Without `.default`, it covers all overloads. The function gets the operator's
    positional arguments, with arrays for tensors and with defaults filled in, and those
    keyword-only arguments that it names. With an argument `out`, it also gets the result's shape
    and type. Its result is cast to that type. It needs no gradient, since torch's backward pass is
    traced too.
    """
    for each in operators:
        if not isinstance(each, OpOverload | OpOverloadPacket):
            raise UsageError(
                f"register takes operators from torch.ops, such as torch.ops.aten.erfcx.default, "
                f"and {each!r} is none."
            )

    def add(function: Lowering) -> Lowering:
        is_ours = getattr(function, "__module__", "").startswith(f"{__package__}.")
        (_OURS if is_ours else _USERS).update(dict.fromkeys(operators, function))
        return function

    return add


def lowering_of(operator: Any) -> Callable[..., Any] | None:
    """Returns the function that stands for an operator. A user's comes before the bridge's."""
    _load_operators()
    keys = operator, getattr(operator, "overloadpacket", None)
    return next((table[key] for table in (_USERS, _OURS) for key in keys if key in table), None)


def built_in() -> list[Any]:
    """Lists the operators in the bridge's own table."""
    _load_operators()
    return list(_OURS)


@functools.cache
def keywords_of(lowering: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(lowering).parameters)
    except ValueError:  # A function that is written in C has no signature.
        return frozenset()


@functools.cache
def _load_operators() -> None:
    importlib.import_module(f"{__package__}.operators")
