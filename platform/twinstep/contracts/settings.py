"""Defines the annotations that say what a setting may be."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

from twinstep.errors import UsageError


@dataclass(frozen=True)
class Within:
    """Limits a number to a range that includes both ends, as in `Annotated[int, Within(1, 8)]`."""

    low: float
    """Holds the smallest value allowed."""
    high: float = math.inf
    """Holds the largest value allowed."""


class Mark(Enum):
    OPERATIONAL = "may change between attempts, so it is no training setting"
    LOCATION = "says where data lies, which may move; made absolute"
    FOLDER = "a file-system path, never a URL; made absolute"
    NAME_OR_FOLDER = "made absolute if it is a folder"


Count = Annotated[int, Within(0)]
"""Annotates a whole number that is at least 0."""
Positive = Annotated[int, Within(1)]
"""Annotates a whole number that is at least 1."""
Amount = Annotated[float, Within(0)]
"""Annotates a number that is at least 0."""
Fraction = Annotated[float, Within(0, 1)]
"""Annotates a number from 0 to 1."""
DataPath = Annotated[str, Mark.LOCATION]
"""Annotates a path or URL that says where data lies. A path is made absolute.

A dataset's may change between attempts, since the data's fingerprint is compared instead.
"""
Folder = Annotated[str, Mark.FOLDER]
"""Annotates a file-system path, which is made absolute. A URL is refused."""
NameOrFolder = Annotated[str, Mark.NAME_OR_FOLDER]
"""Annotates a hub's name or a folder. One that is a folder is made absolute."""
OPERATIONAL = Mark.OPERATIONAL
"""Marks a setting that does not define the training, as in `Annotated[int, OPERATIONAL]`.

It has no part in the run folder's name, and may change between attempts.
"""


class SettingError(UsageError):
    """Reports a bad value from the `__post_init__` of a dataclass of settings.

    Begin the message with the field's name. The dataclass's own key is put before it, so that
    `depth=0 is too small.` becomes `model.depth=0 is too small.`
    """


Patterns = tuple[str, ...]
"""Annotates shell-style patterns for canonical names.

`encoder` also matches everything under it.
"""
