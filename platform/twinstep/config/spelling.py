"""Gives text settings back the spelling that YAML or Hydra read as a number, such as `1.10`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from twinstep.config.components import locate
from twinstep.config.fields import fields_of, is_component, options_of
from twinstep.config.validation import as_number

Spellings = dict[str, tuple[Any, str]]
"""Holds each number or boolean and its text, by dotted key. A list's items have their indices."""


def spellings_of(value: Any, written: Any, key: str = "") -> Spellings:
    """Pairs the numbers and booleans in `value` with the text at their places in `written`."""
    if isinstance(value, int | float):
        return {key: (value, written)} if isinstance(written, str) else {}
    if isinstance(written, dict | list) and type(value) is type(written):
        texts = {str(name): each for name, each in _children(written)}
        return {
            found: pair
            for name, each in _children(value)
            for found, pair in spellings_of(each, texts.get(str(name)), _below(key, name)).items()
        }
    return {}


def respell(schema: Any, values: dict[str, Any], spellings: Spellings) -> dict[str, str]:
    """Puts the text in place of each number or boolean whose setting is text.

    Returns the text of those settings, by dotted key.
    """
    changed = {}
    odd = {key: pair for key, pair in spellings.items() if str(pair[0]) != pair[1]}

    def visit(hint: Any, parent: Any, name: Any, key: str) -> None:
        value = parent[name]
        if isinstance(value, dict | list):
            if any(each.startswith(f"{key}.") for each in odd):
                for child, _ in _children(value):
                    visit(_hint_below(hint, value, child), value, child, _below(key, child))
        elif key in odd and repr(value) == repr(odd[key][0]) and _is_text(hint, *odd[key]):
            parent[name] = changed[key] = odd[key][1]

    for name in values:
        special = {"hydra": _Plugins, "paths": dict[str, str]}
        hint = special.get(name) or _hint_below(schema, values, name)
        visit(hint, values, name, str(name))
    return changed


class _Plugins:
    """Stands for a launcher's or sweeper's settings, which also accept a number that is text."""


def _is_text(hint: Any, value: Any, text: str) -> bool:
    if hint is _Plugins:
        return as_number(text) is not None
    options = options_of(hint)
    literals = [each for kind in options if get_origin(kind) is Literal for each in get_args(kind)]
    if text in literals and value not in literals:
        return True
    if not options:
        return False
    if get_origin(first := options[0]) in (tuple, list, Sequence):  # One value is a list of one.
        return _is_text((*get_args(first), Any)[0], value, text)
    return first in (str, Path)


def _hint_below(hint: Any, value: Any, name: Any) -> Any:
    """Returns the annotation of `value[name]`, where `value` has the annotation `hint`."""
    if hint is _Plugins:
        return hint
    for option in options_of(hint):
        origin, arguments = get_origin(option), get_args(option)
        if isinstance(value, list) and origin in (tuple, list, Sequence) and arguments:
            fixed = origin is tuple and arguments[-1] is not Ellipsis
            return arguments[min(name, len(arguments) - 1) if fixed else 0]
        if isinstance(value, dict) and origin in (dict, Mapping) and arguments:
            return arguments[1]
        if isinstance(value, dict) and dataclasses.is_dataclass(option):
            known, target = fields_of(option), value.get("_target_")
            if is_component(option) and isinstance(target, str) and "${" not in target:
                known = fields_of(locate(target)) | known
            return known[name].hint if name in known else Any
    return Any


def _children(value: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any]]:
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


def _below(key: str, name: Any) -> str:
    return f"{key}.{name}" if key else str(name)
