"""Reads plain data into dataclasses, by their annotations."""

import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from twinstep.config.types import Component, Mark, SettingError, Within, locate
from twinstep.errors import UsageError, suggest

T = TypeVar("T")
REQUIRED = inspect.Parameter.empty


class Slot(NamedTuple):
    """One argument of a schema."""

    name: str
    hint: Any
    default: Any


def slots(schema: Any) -> dict[str, Slot]:
    """The arguments of a dataclass, class or function, by config key (`from_` is `from`)."""
    described: Any = schema if dataclasses.is_dataclass(schema) else _constructor(schema)
    try:
        hints = typing.get_type_hints(described, include_extras=True)
    except NameError:
        hints = {}  # annotations that name what only a type checker imports
    if dataclasses.is_dataclass(schema):
        found = [
            Slot(each.name, hints.get(each.name, Any), _default(each))
            for each in dataclasses.fields(schema)
            if each.init and each.name not in _component_fields(schema)
        ]
    else:
        found = [
            Slot(each.name, hints.get(each.name, Any), each.default)
            for each in inspect.signature(described).parameters.values()
            if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
    return {slot.name.removesuffix("_"): slot for slot in found}


def _constructor(schema: Any) -> Any:
    return schema.__init__ if isinstance(schema, type) else schema  # type: ignore[misc]


def _component_fields(schema: Any) -> tuple[str, ...]:
    return ("target", "settings") if is_component(schema) else ()


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def is_component(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Component)


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def marks(hint: Any) -> set[Any]:
    annotated = [each for each in alternatives(hint) if get_origin(each) is Annotated]
    return {mark for each in annotated for mark in (*each.__metadata__, *marks(get_args(each)[0]))}


def bare(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def read(schema: type[T], value: Any, key: str = "") -> T:
    """`value` as an instance of `schema`, or a `UsageError` that names the key at fault."""
    return typing.cast(T, _read(schema, value, key))


def _read(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _apply_marks(hint.__metadata__, _read(arguments[0], value, key), key)
    if len(options := alternatives(hint)) > 1:
        return _read_union(options, value, key)
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{key}={value} is not known. {suggest(str(value), arguments)}")
        return value
    if origin in (dict, Mapping):
        items = _mapping(value, key).items()
        return {str(name): _read(arguments[1], each, f"{key}.{name}") for name, each in items}
    if origin in (tuple, list, Sequence):
        return _read_sequence(origin, arguments, value, key)
    if hasattr(hint, "from_setting"):
        return hint.from_setting(value, key)
    if is_component(hint):
        return _read_component(hint, _mapping(value, key), key)
    if dataclasses.is_dataclass(hint):
        for name, other in getattr(hint, "set_elsewhere", {}).items():
            if name in _mapping(value, key):
                raise UsageError(f"{key}.{name} follows from {other}. Set that instead.")
        return _construct(hint, _read_slots(slots(hint), _mapping(value, key), key), key)
    return _read_scalar(hint, value, key)


def _read_union(options: Sequence[Any], value: Any, key: str) -> Any:
    if value is None and type(None) in options:
        return None
    real = [each for each in options if each is not type(None)]
    # A mapping's errors should come from the option that is made of keys.
    real.sort(key=lambda each: dataclasses.is_dataclass(each) != isinstance(value, Mapping))
    errors = []
    for option in real:
        try:
            return _read(option, value, key)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _read_sequence(origin: Any, hints: tuple[Any, ...], value: Any, key: str) -> Any:
    values = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if origin is not tuple or hints[-1] is Ellipsis:
        hints = hints[:1] * len(values)
    if len(hints) != len(values):
        raise UsageError(f"{key}={value} should be a list of {len(hints)} values, in [brackets].")
    items = [_read(hint, each, key) for hint, each in zip(hints, values, strict=True)]
    return items if origin is list else tuple(items)


def _read_scalar(hint: Any, value: Any, key: str) -> Any:
    if hint is bool and not isinstance(value, bool):
        raise UsageError(f"{key}={value} should be true or false.")
    if hint is str:
        if not isinstance(value, str | int | float):
            raise UsageError(f"{key}={value} should be text. Put it in quotes.")
        return str(value)
    if hint is int:
        number = as_number(value)
        if number is None or number != int(number):
            raise UsageError(f"{key}={value} should be a whole number, such as 100.")
        return int(number)
    if hint is float:
        if (number := as_number(value)) is None:
            raise UsageError(f"{key}={value} should be a number, such as 0.5 or 1e-4.")
        return float(number)
    return value


def as_number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        number = value if isinstance(value, int) else float(value)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _apply_marks(applied: Sequence[Any], value: Any, key: str) -> Any:
    if value is None:
        return None
    for mark in applied:
        if isinstance(mark, Within) and not mark.low <= value <= mark.high:
            most = "" if mark.high == math.inf else f" and at most {mark.high}"
            raise UsageError(f"{key}={value} should be at least {mark.low}{most}.")
        if mark is Mark.FOLDER and is_url(value):
            raise UsageError(
                f"{key}={value} is a URL, but run and checkpoint folders must be file-system "
                "paths. Mount the store, or copy the run there afterwards."
            )
        if mark in (Mark.FOLDER, Mark.LOCATION) and not is_url(value):
            value = os.path.normpath(Path(value).expanduser().absolute())
    return value


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", text) is not None


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"{key}={value} should be a group of settings, as in {key}.name=value.")
    return value or {}


def _read_slots(
    known: Mapping[str, Slot], values: Mapping[str, Any], key: str, complete: bool = True
) -> dict[str, Any]:
    prefix = f"{key}." if key else ""
    for name in values:
        if name not in known:
            raise UsageError(
                f"{prefix}{name} is not a setting. {suggest(str(name), known, prefix)}"
            )
    for name, slot in known.items():
        absent = complete and name not in values and slot.default is REQUIRED
        if absent or values.get(name) == "???":
            raise UsageError(f"{prefix}{name} is needed. Add {prefix}{name}=…")
    return {
        known[name].name: _read(known[name].hint, value, prefix + name)
        for name, value in values.items()
    }


def _read_component(hint: Any, values: Mapping[str, Any], key: str) -> Any:
    if not isinstance(name := values.get("_target_"), str):
        raise UsageError(f"No {key} is chosen. Add +experiment=…, {key}=… or {key}._target_=…")
    target, own = locate(name), slots(hint)
    given = {each: value for each, value in values.items() if each != "_target_"}
    # A plain class may take further arguments from the runner, so only a dataclass must be whole.
    whole = dataclasses.is_dataclass(target)
    settings = _read_slots(slots(target) | own, given, key, complete=whole)
    outer = {each: settings.pop(each) for each in own if each in settings}
    if whole:
        _construct(target, settings, key)
    return hint(target=name, settings=settings, **outer)


def _construct(schema: Any, settings: Mapping[str, Any], key: str) -> Any:
    try:
        return schema(**settings)
    except SettingError as error:
        raise UsageError(f"{key}.{error}" if key else str(error)) from None
