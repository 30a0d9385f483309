"""Turns settings back into dictionaries: whole, or only the part that defines the training."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from twinstep.config.components import Component, locate
from twinstep.config.fields import REQUIRED, Field, fields_of, is_component, marks_of, without_marks
from twinstep.contracts.settings import Mark


def _entries(settings: Any) -> Iterator[tuple[str, Field, Any]]:
    if isinstance(settings, Component):
        yield "_target_", Field("target", str, REQUIRED), settings.target
        for key, field in fields_of(locate(settings.target)).items():
            if field.name in settings.settings:
                yield key, field, settings.settings[field.name]
    for key, field in fields_of(type(settings)).items():
        yield key, field, getattr(settings, field.name)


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
    known = fields_of(schema)
    if is_component(schema):
        target = values.get("_target_")
        if not isinstance(target, str) or "${" in target:
            return
        supplied = schema.supplied_to(found := locate(target))
        known = {k: field for k, field in fields_of(found).items() if k not in supplied} | known
    for key, field in known.items():
        if _has_entries(hint := without_marks(field.hint)):
            if isinstance(values.setdefault(key, {}), dict):
                add_defaults(hint, values[key])
        elif key not in values and _is_data(default := to_dict(field.default)):
            values[key] = default


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def training_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the training settings that differ from their defaults, by dotted key."""
    found: dict[str, Any] = {}
    for key, field, value in _entries(settings):
        if value == field.default or Mark.OPERATIONAL in marks_of(field.hint):
            continue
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
    return {key: to_dict(value)}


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
