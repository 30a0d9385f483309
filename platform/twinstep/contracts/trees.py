"""Flattens a tree of arrays to named columns, and rebuilds it for the user's code.

A column's name is its path, so the names alone say what the tree was. The entries of a dictionary
at the top keep their own names.
"""

import functools
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

from twinstep.contracts.data import Batch

_BELOW, _ITEM, _FIELD, _WHOLE = "›", "#", ".", "*"


def flattened(tree: Any) -> Batch:
    """Returns the leaves of nested dictionaries and tuples by name. A list of texts is a leaf."""
    if not isinstance(tree, Mapping):
        return dict(_leaves(tree, "")) if _children(tree) else {_BELOW + _WHOLE: tree}
    return {name: leaf for key, each in tree.items() for name, leaf in _leaves(each, str(key))}


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not (children := _children(node)):
        yield path, node
    for key, child in children.items():
        yield from _leaves(child, f"{path}{_BELOW}{key}")


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping):
        return {str(key): each for key, each in node.items()}
    if names := getattr(node, "_fields", None):  # JAX sorts the columns, so each keeps its number.
        return {f"{_ITEM}{n}{_FIELD}{name}": node[n] for n, name in enumerate(names)}
    if isinstance(node, tuple | list) and not all(isinstance(e, str | int | float) for e in node):
        return {f"{_ITEM}{number}": each for number, each in enumerate(node)}
    return {}


def readable(name: str) -> str:
    """Spells a column's path with dots, as in `0.mask`. A tree that is one array is `output`."""
    keys = [key for key in name.split(_BELOW) if key not in ("", _WHOLE)]
    short = (key[1:].rpartition(_FIELD)[2] if key.startswith(_ITEM) else key for key in keys)
    return ".".join(short) or "output"


def rebuilt(batch: Mapping[str, Any]) -> Any:
    """Undoes `flattened`. Only a dictionary keeps the columns that were added, such as `weight`."""
    if not any(_BELOW in name for name in batch):
        return batch
    root: dict[str, Any] = _Branch()
    for name, column in batch.items():
        *parents, last = name.split(_BELOW)
        node = root
        for key in parents:
            node = node.setdefault(key, _Branch())
        node[last] = column
    return _grown(root.get("", root))


class _Branch(dict[str, Any]):
    pass


def _grown(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if _WHOLE in node:
        return node[_WHOLE]
    if not all(key.startswith(_ITEM) for key in node):
        return {key: _grown(each) for key, each in node.items()}
    keys = sorted(node, key=lambda key: int(key[1:].partition(_FIELD)[0]))
    items, names = [_grown(node[key]) for key in keys], [key.partition(_FIELD)[2] for key in keys]
    return _named_tuple(*names)(*items) if all(names) else tuple(items)


@functools.cache
def _named_tuple(*names: str) -> Any:
    return namedtuple("Batch", names)
