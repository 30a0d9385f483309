"""Validates dictionaries against dataclasses with pydantic, and words its errors for people."""

import dataclasses
import functools
import inspect
import math
import os
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypeVar, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, PlainValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from twinstep.config import buckets, loose
from twinstep.config.components import DIRECTIVES, holds_node, is_left_as_data, is_node, locate
from twinstep.config.fields import (
    REQUIRED,
    Field,
    alternatives,
    asks_for_data,
    fields_of,
    is_component,
    marks_of,
    options_of,
    variadic,
)
from twinstep.config.kinds import is_network, is_own, is_written_for_hydra
from twinstep.config.nodes import check_directives, check_nodes, warn_of_typos
from twinstep.contracts.settings import Mark, SettingError, Within
from twinstep.errors import UsageError, suggest

T = TypeVar("T")

_KEY = "\0key\0"  # It stands in messages until pydantic has found the key.
_NEEDED = "{key} is needed. Add {key}=…"
_MAY_BE_INFINITE = ("clip", "every_minutes", "before_eval_seconds")
_LONGEST_NAME, _LONGEST_PATH = 255, 3800  # The second leaves room for the files of a run.
_MESSAGES = {
    "missing": _NEEDED,
    "bool_type": "{key}={value} should be true or false.",
    "string_type": "{key}={value} should be text. Put it in quotes.",
    "int_type": "{key}={value} should be a whole number, such as 100.",
    "float_type": "{key}={value} should be a number, such as 0.5 or 1e-4.",
}


def from_dict(schema: type[T], value: Any, key: str = "") -> T:
    """Builds `schema` from dictionaries, lists and scalars, checking each against its annotation.

    Raises a `UsageError` that names the setting at fault, below the prefix `key`.
    """
    try:
        return typing.cast(T, _adapter(typing.cast(Any, schema)).validate_python(value))
    except ValidationError as failure:
        error = failure.errors()[0]
    path = _dotted(key, *(part for part in error["loc"] if isinstance(part, str)))
    if isinstance(cause := error.get("ctx", {}).get("error"), _Invalid):
        raise UsageError(cause.message(path))
    if isinstance(cause, Exception):
        raise cause  # The user's own class raised it, so its traceback is wanted.
    template = _MESSAGES.get(error["type"], "{key}={value} is not valid: {reason}.")
    raise UsageError(template.format(key=path, value=error["input"], reason=error["msg"]))


class _Invalid(ValueError):
    """Carries a validator's error, which becomes a message once pydantic has found the key."""

    def __init__(self, message: Callable[[str], str]) -> None:
        self.message = message


def _complaint(value: Any, problem: str) -> _Invalid:
    return _Invalid(lambda key: f"{key}={value} {problem}")


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def as_number(value: Any) -> float | None:
    """Returns the finite number that a value is or spells, or else None."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        number = value if isinstance(value, int) else float(value)
        return number if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None


def is_url(text: str) -> bool:
    """Says whether a location begins with a scheme, such as `s3://`."""
    return re.match(r"[A-Za-z][\w+.-]*://", text) is not None


def absolute_path(text: str, key: str) -> str:
    """Expands `~` and makes a path absolute. Raises `UsageError` if no file could have it."""
    try:
        path = os.path.normpath(Path(text).expanduser().absolute())
    except (RuntimeError, ValueError):
        raise UsageError(
            f"{key}={text} names the home of a user who does not exist. For a folder whose name "
            f"begins with ~, write ./{text}"
        ) from None
    names = os.fsencode(path).split(b"/")
    if max(map(len, names)) > _LONGEST_NAME or len(os.fsencode(path)) > _LONGEST_PATH:
        raise UsageError(
            f"{key}={text[:40]}… is too long. A name may have {_LONGEST_NAME} bytes, and a path "
            f"{_LONGEST_PATH}."
        )
    if "\0" in path:
        raise UsageError(f"{key}={text!r} has a null character, which no path can have.")
    return path


def _to_int(value: Any) -> Any:
    return int(n) if (n := as_number(value)) is not None and n == int(n) else value


def _to_float(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[+-]?inf(inity)?", value, re.IGNORECASE):
        return float(value)
    return value if (number := as_number(value)) is None else float(number)


def _to_text(value: Any) -> Any:
    return str(value) if isinstance(value, str | int | float) else value


# These are strict, because pydantic would take `true` for 1. They allow `1e4` for a whole number.
_SCALARS: dict[Any, Any] = {
    bool: pydantic.StrictBool,
    str: Annotated[pydantic.StrictStr, BeforeValidator(_to_text)],
    int: Annotated[pydantic.StrictInt, BeforeValidator(_to_int)],
    float: Annotated[pydantic.StrictFloat, BeforeValidator(_to_float)],
}


def _adapter(hint: Any) -> TypeAdapter[Any]:
    return _cached_adapter(hint, repr(hint))  # `int | str` equals `str | int`, but order matters.


@functools.cache
def _cached_adapter(hint: Any, spelling: str) -> TypeAdapter[Any]:
    return TypeAdapter(_for_pydantic(hint))


def _for_pydantic(hint: Any) -> Any:
    """Rewrites an annotation so that pydantic accepts what people write in YAML and in a shell."""
    origin, arguments = get_origin(hint), get_args(hint)
    checked: Any
    if origin is Annotated:
        marked = AfterValidator(functools.partial(_apply_marks, hint.__metadata__))
        return Annotated[_for_pydantic(arguments[0]), marked]
    if origin in (dict, Mapping):
        checked = dict[str, _for_pydantic(arguments[1] if arguments else Any)]  # type: ignore[misc]
        return Annotated[checked, BeforeValidator(_as_mapping)]
    if origin in (tuple, list, Sequence):
        arguments = arguments or (Any, ...)
        fixed = origin is tuple and arguments[-1] is not Ellipsis
        items = tuple(map(_for_pydantic, arguments if fixed else arguments[:1]))
        checked = list[items] if origin is list else tuple[items if fixed else (*items, ...)]  # type: ignore
        listed = BeforeValidator(functools.partial(_as_list, len(items) if fixed else None))
        return Annotated[checked, listed]
    if validator := _validator_of(hint):
        return Annotated[Any, PlainValidator(functools.partial(validator, hint))]
    return _SCALARS.get(hint, Any) if isinstance(hint, type) else Any


def _validator_of(hint: Any) -> Callable[[Any, Any], Any] | None:
    if len(alternatives(hint)) > 1:
        return _union
    if get_origin(hint) is Literal:
        return _choice
    if hasattr(hint, "from_setting"):
        return _single_value
    if is_component(hint):
        return _component
    return _group if dataclasses.is_dataclass(hint) else None


def _as_mapping(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise _Invalid(
            lambda key: f"{key}={value} should be a group of settings, as in {key}.name=value."
        )
    return {str(name): each for name, each in (value or {}).items()}


def _as_list(length: int | None, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if length not in (None, len(values)):
        raise _complaint(value, f"should be a list of {length} values, in [brackets].")
    return values


def _apply_marks(marks: Sequence[Any], value: Any) -> Any:
    for mark in () if value is None else marks:
        if isinstance(mark, Within) and not mark.low <= value <= mark.high:
            most = "" if mark.high == math.inf else f" and at most {mark.high}"
            raise _complaint(value, f"should be at least {mark.low}{most}.")
        if mark is Mark.FOLDER and is_url(value):
            value = _url_of_folder(value, buckets.MAY_BE_IN_BUCKET in marks)
        if mark in (Mark.FOLDER, Mark.LOCATION) and not is_url(value):
            value = _keyed(absolute_path, value)
        if mark is Mark.NAME_OR_FOLDER and os.path.isdir(os.path.expanduser(value)):  # noqa: PTH111, PTH112
            value = _keyed(absolute_path, value)
    return value


def _url_of_folder(url: str, may_be_in_bucket: bool) -> str:
    if not may_be_in_bucket:
        raise _complaint(
            url, "is a URL, but must be a file-system path. Only checkpoint.dir can be in a bucket."
        )
    if not buckets.in_bucket(url):
        raise _complaint(url, f"is a URL, but not of the form {buckets.FORMS}.")
    return buckets.normalised(url)


def _union(hint: Any, value: Any) -> Any:
    """Reports the one alternative that has the value's form, where pydantic would report all."""
    if value is None and type(None) in alternatives(hint):
        return None
    options = [each for each in alternatives(hint) if each is not type(None)]
    options.sort(key=lambda each: dataclasses.is_dataclass(each) != isinstance(value, Mapping))
    failures = []
    for option in options:
        try:
            return _adapter(option).validate_python(value)
        except ValidationError as failure:
            failures.append(failure)
    raise failures[0]


def _choice(hint: Any, value: Any) -> Any:
    if str(value) == "nan" and "nan" in get_args(hint):
        return "nan"  # Hydra reads it as a number.
    if value not in get_args(hint):
        raise _complaint(value, f"is not known. {suggest(str(value), map(str, get_args(hint)))}")
    return value


def _single_value(kind: Any, value: Any) -> Any:
    """Builds a class that is written as one value."""
    return _keyed(kind.from_setting, value)


def _keyed(read: Callable[[Any, str], Any], value: Any) -> Any:
    """Calls a function whose messages name the key that it is given."""
    try:
        return read(value, _KEY)
    except UsageError as error:
        message = str(error)
    raise _Invalid(lambda key: message.replace(_KEY, key))


def _group(schema: Any, value: Any) -> Any:
    if is_node(value) and not is_own(schema):
        return value
    values = _as_mapping(value)
    for name, other in getattr(schema, "set_elsewhere", {}).items():
        if name in values:
            raise _Invalid(f"{{}}.{name} follows from {other}. Set that instead.".format)
    settings = _arguments((schema,), values, complete=True)
    for field in () if is_own(schema) else fields_of(schema).values():
        if not asks_for_data(field.hint):
            _keyed(check_nodes, {field.name: settings.get(field.name)})
    return _construct(schema, settings)


def _component(kind: Any, value: Any) -> Any:
    values = _as_mapping(value)
    if not isinstance(name := values.pop("_target_", None), str):
        raise _Invalid(
            "No {0} is chosen. Add +experiment=…, {0}=… or {0}._target_=…, or name your own "
            "primary config with --config-name.".format
        )
    target = locate(name)
    kind = kind.schema_for(target)
    directives = _directives(target, values)
    supplied = [each for each in kind.supplied_to(target) if each in fields_of(target)]
    if given := next((each for each in supplied if each in values), None):
        raise _Invalid(lambda key: f"{key}.{given} is not a setting: Twinstep gives it. Remove it.")
    # Other classes may take arguments from the dataset, so only a dataclass must have them all.
    complete = dataclasses.is_dataclass(target) and not (supplied or is_written_for_hydra(target))
    settings = _arguments((target, kind), values, complete and not is_network(target))
    own = {each: settings.pop(each) for each in fields_of(kind) if each in settings}
    settings |= {each: own[each] for each in kind.shared_with(target) if own.get(each) is not None}
    hints = {field.name: field.hint for field in fields_of(target).values()}
    built = {
        k: v for k, v in settings.items() if not is_left_as_data(target, hints.get(k), directives)
    }
    _keyed(
        check_nodes, {**(settings if is_own(target) else built), "_args_": directives.get("_args_")}
    )
    if complete and not is_network(target) and not holds_node(built):
        _construct(target, settings)
    return kind(target=name, settings=settings, directives=directives, **own)


def _directives(target: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Takes Hydra's keys, such as `_recursive_`, out of a component's `values`."""
    _keyed(check_directives, values)
    found = {each: values.pop(each) for each in DIRECTIVES if each in values}
    if found.pop("_partial_", False):
        raise _Invalid(
            "{0}._partial_=true leaves {0} unbuilt, and no code of yours runs that could finish "
            "it. Remove it, and give the remaining arguments as keys of {0}.".format
        )
    if found.get("_args_") and not variadic(target, inspect.Parameter.VAR_POSITIONAL):
        raise _Invalid("{0}._args_ is only for *args. Give {0}'s arguments by name.".format)
    return found


def _arguments(schemas: tuple[Any, ...], values: dict[str, Any], complete: bool) -> dict[str, Any]:
    """Validates config keys, and returns their values by the names of the arguments."""
    fields, adapter = _keys_of(schemas, complete)
    keys = {field.name: key for key, field in fields.items()}
    values = {keys.get(name, name): each for name, each in values.items()}
    extra = {name: each for name, each in values.items() if name not in fields}
    if extra and not variadic(schemas[0]):
        name = next(iter(extra))

        def unknown(key: str) -> str:
            hint = suggest(name, fields, f"{key}." if key else "")
            free = "" if key or "model" not in fields else " A value of your own goes under `vars`."
            return f"{_dotted(key, name)} is not a setting. {hint}{free}"

        raise _Invalid(unknown)
    if extra:
        warn_of_typos(schemas[0], extra, fields)
    if blank := next((each for each in values if values[each] == "???"), None):
        raise _Invalid(lambda key: _NEEDED.format(key=_dotted(key, blank)))
    valid = adapter.validate_python(values) | extra
    for each, value in valid.items():
        _check_numbers(each, value, not is_own(schemas[0]) or each in _MAY_BE_INFINITE)
    return {fields[each].name if each in fields else each: valid[each] for each in values}


def _check_numbers(name: str, value: Any, may_be_infinite: bool) -> None:
    if isinstance(value, dict | list | tuple):
        for part, each in value.items() if isinstance(value, dict) else (("", v) for v in value):
            _check_numbers(_dotted(name, str(part)), each, may_be_infinite)
    elif isinstance(value, float) and not (
        math.isfinite(value) or (may_be_infinite and value == value)
    ):
        template = _MESSAGES["float_type"]
        raise _Invalid(lambda key: template.format(key=_dotted(key, name), value=value))


@functools.cache
def _keys_of(schemas: tuple[Any, ...], complete: bool) -> tuple[dict[str, Field], TypeAdapter[Any]]:
    fields = {key: field for schema in schemas for key, field in fields_of(schema).items()}
    hints = {
        key: _for_argument(schema, field)
        for schema in schemas
        for key, field in fields_of(schema).items()
    }
    for key, field in fields.items():
        if not complete or field.default is not REQUIRED:
            hints[key] = NotRequired[hints[key]]
    return fields, TypeAdapter(TypedDict("Settings", hints))  # type: ignore[operator]


def _for_argument(schema: Any, field: Field) -> Any:
    if is_own(schema) or marks_of(field.hint):
        return _for_pydantic(field.hint)
    return Annotated[Any, PlainValidator(functools.partial(_users_argument, schema, field))]


def _users_argument(schema: Any, field: Field, value: Any) -> Any:
    """Applies an annotation of the user's. Hydra never checks one, so it may well be loose."""
    options = options_of(hint := field.hint)
    if is_node(value) and not any(map(is_component, options)) and not asks_for_data(hint):
        return value
    as_in_hydra = is_written_for_hydra(schema)
    if as_in_hydra and loose.is_default(value, field.default):
        return field.default
    if as_in_hydra and not loose.is_converted(options, value):
        return value
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError:
        is_settings = dataclasses.is_dataclass(schema) and not (as_in_hydra or is_network(schema))
        if is_settings or loose.is_mistake(options, value):
            raise
        return value


def _construct(schema: Any, settings: Mapping[str, Any]) -> Any:
    try:
        return schema(**settings)
    except SettingError as error:
        rest = str(error)
    raise _Invalid(lambda key: _dotted(key, rest))
