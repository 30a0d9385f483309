"""Makes a dataset's facts plain values, so that an export gives the model what training did."""

import math
from collections.abc import Mapping
from typing import Any

from twinstep.errors import UsageError


def storable(value: Any, key: str = "facts") -> Any:
    """Turns arrays and NumPy's scalars into Python's own, and refuses what JSON cannot hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {storable(name, key): storable(v, f"{key}[{name!r}]") for name, v in value.items()}
    if isinstance(value, list | tuple):
        items = [storable(each, key) for each in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise UsageError(
        f"The dataset's {key} holds {value!r}, which cannot be stored with the weights. Use finite "
        "numbers, text, lists and dictionaries."
    )
