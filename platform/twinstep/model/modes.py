"""Knows the names by which Flax modules are usually told whether they are training."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from twinstep.config.fields import REQUIRED, fields_of
from twinstep.errors import UsageError

MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""Maps each name of a field or an argument to the value that it has in training."""


def mode_arguments(function: Callable[..., Any], training: bool) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters
    return {name: training == means for name, means in MODES.items() if name in parameters}


def required_modes(kind: type) -> dict[str, bool]:
    """Returns values for the mode's fields that a Linen module cannot be built without."""
    fields = fields_of(kind)
    return {n: MODES[n] for n in MODES if n in fields and fields[n].default is REQUIRED}


def refuse_set_modes(kind: type, settings: Mapping[str, Any], key: str) -> None:
    """Raises `UsageError` if the config below `key` changes a field that each call overwrites."""
    defaults = {name: field.default for name, field in fields_of(kind).items() if name in MODES}
    if name := next((n for n, each in defaults.items() if settings.get(n, each) != each), None):
        raise UsageError(
            f"{key}.{name} is not a setting: Twinstep sets it, for training and for evaluation. "
            "Remove it."
        )
