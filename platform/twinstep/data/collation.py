"""Stacks a user's examples into a batch, and fingerprints them, whatever their form."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinstep.errors import UsageError, listing

_DEEPEST = 8


def stacked(examples: Sequence[Any]) -> Any:
    """Stacks the arrays at each place in dictionaries and tuples. Texts become a list."""
    first = examples[0]
    if isinstance(first, str):
        return list(examples)
    if isinstance(first, Mapping):
        if odd := next((each for each in examples if each.keys() != first.keys()), None):
            raise UsageError(f"Some examples have the keys {list(first)}, and some {list(odd)}.")
        return {key: stacked([each[key] for each in examples]) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not _holds_numbers(first)):
        _require_equal([len(each) for each in examples], "lengths")
        return _like(first, [stacked(each) for each in zip(*examples, strict=True)])
    arrays = [np.asarray(_without_picture(each)) for each in examples]
    _require_equal([each.shape for each in arrays], "shapes")
    return np.stack(arrays)


def _holds_numbers(items: list[Any]) -> bool:
    return all(isinstance(e, int | float) or (type(e) is list and _holds_numbers(e)) for e in items)


def _require_equal(found: list[Any], kind: str) -> None:
    if len(distinct := dict.fromkeys(found)) > 1:
        raise UsageError(
            f"Examples with the {kind} {listing(distinct, 3)} cannot be stacked. Pad them, in the "
            "dataset or in a collate_fn."
        )


def with_pictures_as_arrays(example: Any) -> Any:
    """Replaces each PIL image by its pixels, of shape (height, width, channels)."""
    return _mapped(_without_picture, example)


def _without_picture(value: Any) -> Any:
    return np.atleast_3d(np.array(value)) if hasattr(value, "getbands") else value


def _mapped(change: Callable[[Any], Any], node: Any) -> Any:
    if type(node) is dict:
        return {key: _mapped(change, each) for key, each in node.items()}
    if isinstance(node, tuple) or type(node) is list:
        items = [_mapped(change, each) for each in node]
        return items if type(node) is list else _like(node, items)
    return change(node)


def _like(sequence: Any, items: list[Any]) -> tuple[Any, ...]:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)


def digest(example: Any) -> str:
    """Hashes the values in an example, also those in the attributes of its objects."""
    found = hashlib.sha256()
    for piece in _pieces(example, _DEEPEST):
        found.update(piece)
    return found.hexdigest()[:16]


def _pieces(node: Any, depth: int) -> Iterator[bytes]:
    if isinstance(node, str | bytes | int | float | None):
        yield repr(node).encode()
    elif hasattr(node, "__array__") or hasattr(node, "getbands"):
        if hasattr(node, "to_dense"):  # NumPy takes neither bfloat16 nor sparse tensors.
            node = node.detach().to_dense().cpu()
            node = node.double() if node.is_floating_point() else node
        array = np.asarray(node)
        yield str(array.shape).encode()
        yield from _pieces(array.tolist(), depth) if array.dtype.hasobject else [array.tobytes()]
    elif depth:
        children = (
            node if isinstance(node, Mapping | tuple | list) else getattr(node, "__dict__", ())
        )
        for child in children.values() if isinstance(children, Mapping) else children:
            yield from _pieces(child, depth - 1)
