"""The vocabulary of schemas: annotations that say what a setting may be."""

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any

from twinstep.errors import UsageError, suggest


@dataclass(frozen=True)
class Within:
    low: float
    high: float = math.inf


class Mark(Enum):
    OPERATIONAL = "may change between attempts, so it is no training setting"
    LOCATION = "says where data lies, which may move; made absolute"
    FOLDER = "a file-system path, never a URL; made absolute"


Count = Annotated[int, Within(0)]
Positive = Annotated[int, Within(1)]
Amount = Annotated[float, Within(0)]
Fraction = Annotated[float, Within(0, 1)]
DataPath = Annotated[str, Mark.LOCATION]
Folder = Annotated[str, Mark.FOLDER]
OPERATIONAL = Mark.OPERATIONAL


class SettingError(UsageError):
    """Raised by a schema's own checks; the reader puts the schema's key before the message."""


@dataclass(frozen=True, kw_only=True)
class Component:
    """A `_target_` with its arguments. The target's signature is their schema."""

    target: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build(self, **more: Any) -> Any:
        return locate(self.target)(**self.settings, **more)


def locate(target: str) -> Any:
    module_name, _, name = target.rpartition(".")
    if not module_name or target.startswith("."):
        raise UsageError(f"_target_={target} should look like module.Class.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"_target_={target} cannot be imported: {error}. "
            "Your own modules are found in the folder given by --config-dir."
        ) from None
    if not hasattr(module, name):
        public = (each for each in vars(module) if not each.startswith("_"))
        raise UsageError(f"_target_={target} does not exist. {suggest(name, public)}")
    return getattr(module, name)
