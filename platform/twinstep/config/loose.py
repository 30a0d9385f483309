"""Judges values against annotations that were written for Hydra, which never checks them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_origin


def is_default(value: Any, default: Any) -> bool:
    """Says whether `value` is `default` after a trip through the config, which has no tuples."""
    return repr(value) == repr(_with_lists(default))


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(each) for key, each in value.items()}
    return [_with_lists(each) for each in value] if isinstance(value, list | tuple) else value


def is_converted(options: list[Any], value: Any) -> bool:
    """Says whether an annotation leaves no doubt of what a value stands for, as `1e4` for `int`."""
    if value is None or len(options) != 1 or isinstance(value, Mapping):
        return isinstance(value, Mapping) and all(map(dataclasses.is_dataclass, options))
    is_sequence = get_origin(options[0]) in (tuple, list, Sequence)
    return is_sequence == isinstance(value, list | tuple)


def is_mistake(options: list[Any], value: Any) -> bool:
    """Says whether a value misses its annotation by more than a loose annotation would."""
    if value is None:
        return False
    if any(dataclasses.is_dataclass(each) or get_origin(each) is Literal for each in options):
        return True
    return isinstance(value, str) and all(each in (int, float, bool) for each in options)
