"""Finds the config keys of a dataclass, class or function, with their annotations and defaults."""

import dataclasses
import functools
import inspect
import re
import types
import typing
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from twinstep.config.kinds import derives_from, is_network
from twinstep.errors import UsageError

REQUIRED = inspect.Parameter.empty

_MAPPINGS = (dict, Mapping, MutableMapping)
# Their constructors are written with `**kwargs`, only to pass them on to one that takes none.
_WITHOUT_ARGUMENTS = (
    "builtins.object",
    "torch.nn.modules.module.Module",
    "lightning.pytorch.core.module.LightningModule",
    "pytorch_lightning.core.module.LightningModule",
)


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
        # The annotations name something that only a type checker imports.
        hints = _mapping_hints(getattr(described, "__annotations__", {}))
    if dataclasses.is_dataclass(schema):
        internal = ("target", "settings", "directives") if is_component(schema) else ()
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
    names = {field.name for field in found}
    keys = {name: name if name[:-1] in names else name.removesuffix("_") for name in names}
    return {keys[field.name]: _nullable_if_unset(field) for field in found}


_cached_fields = functools.cache(_fields)


def _mapping_hints(annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Recognises mappings by their spelling, among annotations that cannot be evaluated."""
    from omegaconf import DictConfig

    pattern = r"(?:<class ')?(?:[\w.]*Optional\[)?(?:\w+\.)*(DictConfig|[Dd]ict|Mapping)\b"
    of_anything = r"(?!\[\w+, (?![\w.]*(Any|[Dd]ict)))"
    found = {name: re.match(pattern + of_anything, str(each)) for name, each in annotations.items()}
    return {k: DictConfig if m[1] == "DictConfig" else dict for k, m in found.items() if m}


def hint_of(target: Any, name: str) -> Any:
    """Returns the annotation of an argument, or `Any` if it has none or cannot be inspected."""
    known = fields_of(target).values() if has_signature(target) else ()
    return next((field.hint for field in known if field.name == name), Any)


@functools.cache
def has_signature(target: Any) -> bool:
    try:
        inspect.signature(target)
    except (ValueError, TypeError):
        return False
    return True


def variadic(target: Any, kind: Any = inspect.Parameter.VAR_KEYWORD) -> bool:
    """Says whether a class or function takes `**kwargs`, or another `kind` of parameter."""
    if isinstance(target, type):
        owner = next(each for each in target.__mro__ if "__init__" in vars(each))
        if f"{owner.__module__}.{owner.__qualname__}" in _WITHOUT_ARGUMENTS:
            return False
    parameters = _parameters(constructor := _constructor(target))
    if dataclasses.is_dataclass(target) and not is_network(target):
        # Hugging Face's configs wrap the generated constructor in one that takes more.
        parameters += inspect.signature(constructor, follow_wrapped=False).parameters.values()
    return any(each.kind == kind for each in parameters)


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
    return derives_from(hint, "twinstep.config.components.Component")


def options_of(hint: Any) -> list[Any]:
    """Returns the types that an annotation allows, other than None and without their marks."""
    if len(members := alternatives(without_marks(hint))) > 1:
        return [option for member in members for option in options_of(member)]
    return [each for each in members if each is not type(None)]


def is_plain_mapping(hint: Any) -> bool:
    return any((get_origin(each) or each) in _MAPPINGS for each in options_of(hint))


def is_omegaconf(hint: Any, value: Any) -> bool:
    """Says whether an annotation names OmegaConf's container for a dictionary or a list."""
    name = "listconfig.ListConfig" if isinstance(value, list) else "dictconfig.DictConfig"
    return any(derives_from(each, f"omegaconf.{name}") for each in options_of(hint))


def asks_for_data(hint: Any) -> bool:
    """Says whether an annotation has a mapping of settings where a node would be."""

    def asks(option: Any) -> bool:
        origin, arguments = get_origin(option) or option, get_args(option)
        if origin in _MAPPINGS:
            return not arguments or arguments[1] in (Any, object) or asks_for_data(arguments[1])
        if origin in (list, tuple, Sequence):
            return bool(arguments) and asks_for_data(arguments[0])
        return is_omegaconf(option, {}) or is_omegaconf(option, [])

    return any(map(asks, options_of(hint)))


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or else the hint alone."""
    return get_args(hint) if get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def marks_of(hint: Any) -> set[Any]:
    """Returns the metadata of every `Annotated` in a hint, such as `OPERATIONAL`."""
    annotated = [each for each in alternatives(hint) if get_origin(each) is Annotated]
    return {mark for each in annotated for mark in (*each.__metadata__, *marks_of(each.__origin__))}


def without_marks(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint
