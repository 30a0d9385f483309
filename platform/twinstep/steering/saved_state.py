"""Saves and restores the state of a callback."""

import functools
import inspect
import pickle
import warnings
from typing import Any

from twinstep.contracts import seeding
from twinstep.contracts.callbacks import Controller, Observer
from twinstep.errors import UsageError
from twinstep.host import plain_data

MOST_BYTES = 16 * 2**20
_PLAIN = "numbers, text, arrays and containers of them"


class SavedState:
    """Takes a callback's `state_dict`, or else the attributes that change from now on."""

    def __init__(self, key: str, callback: Observer) -> None:
        self._key, self._callback = key, callback
        self._is_own = hasattr(callback, "state_dict")
        if self._is_own != hasattr(callback, "load_state_dict"):
            raise UsageError(f"{key} needs both state_dict and load_state_dict, or neither.")
        attributes = {} if self._is_own else _attributes(callback)
        self._initial = {name: _fingerprint(value) for name, value in attributes.items()}

    def dumped(self) -> str:
        callback: Any = self._callback
        text = plain_data.as_text(callback.state_dict() if self._is_own else self._changed())
        if text is None:
            raise UsageError(f"The state_dict of {self._key} may only hold {_PLAIN}.")
        if (size := len(text) * 3 // 4) > MOST_BYTES:
            raise UsageError(
                f"The state of {self._key} has {size:,} bytes, and may have {MOST_BYTES:,}. "
                "Define state_dict and load_state_dict, and leave out what is not needed."
            )
        return text

    def load(self, text: str) -> None:
        callback: Any = self._callback
        state = plain_data.from_text(text)
        if self._is_own:
            callback.load_state_dict(state)
            return
        for name, value in state.items():
            if seeding.is_generator(generator := getattr(callback, name, None)):
                seeding.set_state(generator, value)
            else:
                object.__setattr__(callback, name, value)  # Its dataclass may be frozen.

    def _changed(self) -> dict[str, Any]:
        changed = {}
        for name, value in _attributes(self._callback).items():
            if name in self._initial and _fingerprint(value) == self._initial[name]:
                continue
            if seeding.is_generator(value) and name in self._initial:
                changed[name] = seeding.state_of(value)
            elif plain_data.encoded(value) is not None:
                changed[name] = value
            elif isinstance(self._callback, Controller):
                warnings.warn(
                    f"{self._key} has changed its attribute {name}, which no checkpoint holds, so "
                    f"a continued run may decide differently. Only {_PLAIN} are saved. Define "
                    "state_dict and load_state_dict.",
                    stacklevel=1,
                )
        return changed


def _attributes(callback: Observer) -> dict[str, Any]:
    """Returns the data that a callback has, be it in its instance, its slots or its class."""
    computed = property, functools.cached_property
    found = {
        name: getattr(callback, name)
        for name in dir(callback)
        if not name.startswith("__")
        and not isinstance(getattr(type(callback), name, None), computed)
        and hasattr(callback, name)
    }
    return {name: value for name, value in found.items() if not inspect.isroutine(value)}


def _fingerprint(value: Any) -> bytes | int:
    try:
        return plain_data.encoded(value) or pickle.dumps(value)
    except Exception:  # Whatever cannot be pickled, such as an open file, is known by identity.
        return id(value)
