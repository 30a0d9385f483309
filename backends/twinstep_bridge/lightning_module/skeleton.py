"""Takes the tensors out of any object, such as a batch, and puts others in their places."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any


class Skeleton:
    """Holds a copy of an object without the `leaves` that `is_leaf` accepts."""

    def __init__(self, whole: Any, is_leaf: Callable[[Any], bool]) -> None:
        self.leaves: list[Any] = []
        self._kept: list[Any] = []
        """Lists classes, functions and layers, which are referred to and not copied."""

        def reference(part: Any) -> tuple[bool, int] | None:
            if not (is_taken := is_leaf(part)) and not callable(part):
                return None
            (shelf := self.leaves if is_taken else self._kept).append(part)
            return is_taken, len(shelf) - 1

        pickler = pickle.Pickler(content := io.BytesIO())
        pickler.persistent_id = reference  # type: ignore[method-assign]
        pickler.dump(whole)
        self._content = content.getvalue()

    @property
    def key(self) -> Any:
        """Returns something that is equal for objects which differ only in their leaves."""
        return self._content, *map(id, self._kept)

    def filled(self, leaves: Sequence[Any]) -> Any:
        def referred(reference: tuple[bool, int]) -> Any:
            return (leaves if reference[0] else self._kept)[reference[1]]

        unpickler = pickle.Unpickler(io.BytesIO(self._content))
        unpickler.persistent_load = referred  # type: ignore[method-assign]
        return unpickler.load()
