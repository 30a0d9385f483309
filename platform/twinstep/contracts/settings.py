"""The vocabulary of schemas: annotations that say what a setting may be."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

from twinstep.errors import UsageError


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


Patterns = tuple[str, ...]
"""Shell-style patterns for canonical names. `encoder` also matches everything under it."""
