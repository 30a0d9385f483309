"""Reads and writes Flax's files of weights: trees in msgpack, and `flax.training`'s checkpoints."""

import mmap
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgpack

from twinstep import UsageError
from twinstep.errors import listing
from twinstep.weights import Lazy, Tensors


def read_tree(path: Path) -> dict[str, Any]:
    """Returns the nested dictionaries of NumPy arrays in a msgpack file."""
    from flax.serialization import msgpack_restore

    try:
        with path.open("rb") as file:
            # Mapping the file keeps a second copy of the weights out of memory.
            content: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        tree = msgpack_restore(content)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, msgpack.UnpackException):
        tree = None
    if not isinstance(tree, dict):
        raise UsageError(
            f"{path} is not a Flax msgpack file, or is cut short. Copy or download it again."
        )
    return tree


def write_tree(path: Path, tensors: Tensors) -> None:
    """Writes tensors, named like `a/b/kernel`, as a tree in msgpack. One is in memory at a time."""
    from flax.traverse_util import unflatten_dict

    with path.open("wb") as file:
        _write(file, unflatten_dict(tensors, sep="/"))


def _write(file: IO[bytes], node: Mapping[str, Any] | Lazy) -> None:
    from flax.serialization import msgpack_serialize

    if isinstance(node, Lazy):
        file.write(msgpack_serialize(node.read()))
        return
    file.write(msgpack.Packer().pack_map_header(len(node)))
    for key in sorted(node):
        file.write(msgpack.packb(key))
        _write(file, node[key])


def checkpoint_step(path: Path) -> int | None:
    """Returns the number in the name `checkpoint_<step>`. An unfinished checkpoint has none."""
    found = re.fullmatch(r"checkpoint_(\d+)", path.name)
    return int(found[1]) if found else None


def newest_checkpoint(folder: Path) -> Path | None:
    """Returns the `checkpoint_<step>` in a folder that has the highest step, if there is one."""
    steps = {checkpoint_step(each): each for each in folder.glob("checkpoint_*")}
    return steps[max(known)] if (known := [n for n in steps if n is not None]) else None


def read_checkpoint(path: Path, keys: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the first of `keys` that a checkpoint has, and the tree of NumPy arrays under it.

    The checkpoint is a msgpack file or an Orbax folder. Of a folder, nothing else is read.
    """
    if path.is_file():
        state = read_tree(path)
        return (key := _first(keys, state, path)), state[key]
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as reader:
            stored = reader.metadata(path.absolute()).item_metadata.tree
            item = {(key := _first(keys, stored, path)): stored[key]}
            # The devices that the arrays were sharded over are not here.
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
            wanted = ocp.args.PyTreeRestore(item, restore_args=on_host, partial_restore=True)
            return key, reader.restore(path.absolute(), wanted)[key]
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and plain `Exception`.
        cause = str(error).partition("\n")[0][:200]
        raise UsageError(
            f"{path} is not a whole Orbax checkpoint ({cause}). Copy it again, or name another."
        ) from None


def _first(keys: Sequence[str], state: Mapping[str, Any], path: Path) -> str:
    for key in keys:
        if isinstance(state.get(key), Mapping):
            return key
    raise UsageError(f"{path} has no {' or '.join(keys)}. It has: {listing(state)}.")
