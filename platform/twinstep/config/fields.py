"""Finds the config keys of a dataclass, class or function, with their annotations and defaults."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from twinstep.config.components import Component
from twinstep.errors import UsageError

REQUIRED = inspect.Parameter.empty


class Field(NamedTuple):
    """Describes one argument of a schema. Its `default` is `REQUIRED` if it has none."""

    name: str
    hint: Any
    default: Any


def fields_of(schema: Any) -> dict[str, Field]:
    """Returns the arguments of a dataclass, class or function, by config key.

    Each has a `name`, a type `hint` and a `default`, which is `inspect.Parameter.empty` if the
    argument is required. A trailing underscore is not part of the key, so the argument `from_` is
    the key `from`.
    """
    return dict((_cached_fields if isinstance(schema, Hashable) else _fields)(schema))


def _fields(schema: Any) -> dict[str, Field]:
    described: Any = schema if dataclasses.is_dataclass(schema) else _constructor(schema)
    try:
        hints = typing.get_type_hints(described, include_extras=True)
    except (NameError, AttributeError, TypeError, SyntaxError):
        hints = {}  # The annotations name something that only a type checker imports.
    if dataclasses.is_dataclass(schema):
        internal = ("target", "settings") if is_component(schema) else ()
        found = [
            Field(each.name, hints.get(each.name, Any), _default(each))
            for each in dataclasses.fields(schema)
            if each.init and each.name not in internal
        ]
    else:
        found = [
            Field(each.name, hints.get(each.name, Any), each.default)
            for each in _parameters(described)
            if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
    return {field.name.removesuffix("_"): _nullable_if_unset(field) for field in found}


_cached_fields = functools.cache(_fields)


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (ValueError, TypeError):
        raise UsageError(f"{function!r} cannot be a _target_: its arguments are unknown.") from None


def _nullable_if_unset(field: Field) -> Field:
    """Reads `x: int = None` as `x: int | None = None`.

    A group, and a list or mapping with typed items, already take null to mean an empty one.
    """
    hint = without_marks(field.hint)
    container = get_origin(hint) in (dict, Mapping, tuple, list, Sequence) and get_args(hint)
    if field.default is not None or hint is Any or container or dataclasses.is_dataclass(hint):
        return field
    try:
        return field._replace(hint=typing.Optional[field.hint])  # noqa: UP045
    except TypeError:  # The annotation is not a type, so nothing is checked against it.
        return field


def _constructor(schema: Any) -> Any:
    return schema.__init__ if isinstance(schema, type) else schema  # type: ignore[misc]


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def is_component(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Component)


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or else the hint alone."""
    return get_args(hint) if get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def marks_of(hint: Any) -> set[Any]:
    """Returns the metadata of every `Annotated` in a hint, such as `OPERATIONAL`."""
    annotated = [each for each in alternatives(hint) if get_origin(each) is Annotated]
    return {mark for each in annotated for mark in (*each.__metadata__, *marks_of(each.__origin__))}


def without_marks(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint
