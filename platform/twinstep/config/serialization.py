"""Turns settings back into dictionaries: whole, or only the part that defines the training."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from twinstep.config.components import Component, is_node, locate
from twinstep.config.fields import REQUIRED, Field, fields_of, is_component, marks_of, without_marks
from twinstep.config.kinds import is_datamodule, is_loader, is_written_for_hydra
from twinstep.contracts.settings import Mark
from twinstep.errors import UsageError

_LOADING = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_DATAMODULE_MARKS = dict.fromkeys(_LOADING, Mark.OPERATIONAL) | dict.fromkeys(
    ("data_dir", "root", "data_root", "data_path"), Mark.LOCATION
)


def _entries(settings: Any) -> Iterator[tuple[str, Field, Any]]:
    if isinstance(settings, Component):
        yield "_target_", Field("target", str, REQUIRED), settings.target
        yield from _arguments(settings)
    for key, field in fields_of(type(settings)).items():
        yield key, field, getattr(settings, field.name)


def _arguments(component: Component) -> Iterator[tuple[str, Field, Any]]:
    """Yields a component's named arguments, and then its `**kwargs` and directives."""
    target, given = locate(component.target), {**component.settings, **component.directives}
    known = fields_of(target)
    names = {field.name for field in known.values()}
    known |= {name: Field(name, Any, REQUIRED) for name in given if name not in names}
    marks = _DATAMODULE_MARKS if is_datamodule(target) else {}
    for key, field in known.items():
        if field.name in given and key not in component.shared_with(target):
            hint = Annotated[Any, marks[key]] if key in marks else field.hint
            yield key, field._replace(hint=hint), given[field.name]


def _without_loading(value: Any) -> Any:
    """Drops from the nodes of loaders and datamodules the keys that only decide their speed."""
    if isinstance(value, list):
        return [_without_loading(each) for each in value]
    if not isinstance(value, dict):
        return value
    dropped = _LOADING if value.keys() & _LOADING and _loads(value.get("_target_")) else ()
    return {key: _without_loading(each) for key, each in value.items() if key not in dropped}


def _loads(target: Any) -> bool:
    try:
        found = locate(str(target))
    except UsageError:  # The user's class takes this mapping as data, with a meaning of its own.
        return False
    return is_loader(found) or is_datamodule(found)


def _has_entries(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not hasattr(value, "to_setting")


def to_dict(value: Any, terse: bool = False) -> Any:
    """Converts settings to dictionaries, lists and scalars, which `from_dict` reads back.

    With `terse`, keys that are unset (None or empty, as by default) are left out. They always are
    in the entries of a mapping, such as phases.
    """
    if hasattr(value, "to_setting"):
        return value.to_setting()
    if _has_entries(value):
        return {
            key: to_dict(each, terse)
            for key, field, each in _entries(value)
            if not (terse and each == field.default and each in (None, (), {}))
        }
    if isinstance(value, Mapping):
        return {key: to_dict(each, terse=True) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_dict(each, terse) for each in value]
    return value


def add_defaults(schema: Any, values: dict[str, Any]) -> None:
    """Adds every default that `values` lacks, so that Hydra can show and interpolate it."""
    known, found = fields_of(schema), None
    if is_component(schema):
        target = values.get("_target_")
        if not isinstance(target, str) or "${" in target:
            return
        schema = schema.schema_for(found := locate(target))
        known, supplied = fields_of(schema), schema.supplied_to(found)
        known = {k: field for k, field in known.items() if k not in schema.shared_with(found)}
        known = {k: field for k, field in fields_of(found).items() if k not in supplied} | known
    for key, field in known.items():
        if spelt := [each for each in values if each in (key, field.name)]:
            # An override may say `lambda` where a file, and what refers to it, says `lambda_`.
            key = spelt[0]
            values |= dict.fromkeys(spelt, values[spelt[-1]])
        if key not in values and field.default is None and is_written_for_hydra(found):
            values[key] = None
        if _has_entries(hint := without_marks(field.hint)):
            is_built = is_node(values.get(key)) and not is_component(hint)
            if isinstance(values.setdefault(key, {}), dict) and not is_built:
                add_defaults(hint, values[key])
        elif key not in values and _is_data(default := to_dict(field.default)):
            values[key] = default


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is None or (type(value) in (str, int, float, bool) and value == value)


def training_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the training settings that differ from their defaults, by dotted key."""
    found: dict[str, Any] = {}
    for key, field, value in _entries(settings):
        if value == field.default or Mark.OPERATIONAL in marks_of(field.hint):
            continue
        found |= _flat_settings(value, prefix + key)
    for key, value in getattr(settings, "also_training", {}).items():
        found |= _flat_settings(value, prefix + key)
    return found


def _flat_settings(value: Any, key: str) -> dict[str, Any]:
    if _has_entries(value):
        return training_settings(value, f"{key}.")
    if isinstance(value, Mapping) and any(map(_has_entries, value.values())):
        found = {key: list(value)}  # the order of phases and updates matters
        for name, each in value.items():
            found |= _flat_settings(each, f"{key}.{name}")
        return found
    data = to_dict(value)
    return {key: _without_loading(data) if key.startswith("dataset.") else data}


def location_keys(settings: Any) -> set[str]:
    """Returns the keys that only say where data lies."""
    return marked_keys(settings, Mark.LOCATION)


def marked_keys(settings: Any, mark: Mark, prefix: str = "") -> set[str]:
    found = set()
    for key, field, value in _entries(settings):
        if mark in marks_of(field.hint):
            found.add(prefix + key)
        elif _has_entries(value):
            found |= marked_keys(value, mark, f"{prefix}{key}.")
        elif isinstance(value, Mapping) and prefix.startswith("dataset."):  # A mixture's sources.
            for name in (name for name, each in value.items() if isinstance(each, Component)):
                found |= marked_keys(value[name], mark, f"{prefix}{key}.{name}.")
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested mappings by dotted key, with `prefix` before each key.

    Lists and empty mappings are kept as values.
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
