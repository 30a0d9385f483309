"""Finds the network's inputs and the target in a batch, and turns pictures into floats."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twinstep.contracts.data import Batch
from twinstep.contracts.trees import rebuilt
from twinstep.errors import UsageError, listing, suggest

Key = int | str
Inputs = Key | tuple[Key, ...] | dict[str, Key]

_TARGETS = ("label", "labels", "target", "targets", "y")
_BOOKKEEPING = ("weight", "damaged", "id", "idx", "index")
_CHANNELS = (1, 3, 4)


class Selection(NamedTuple):
    """Holds the network's arguments, and the target."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


def select(batch: Batch, inputs: Inputs | None, target: Key | None) -> Selection:
    """Takes what `model.input` and `model.target` name, or else what the batch's form suggests."""
    tree = rebuilt(batch)
    if isinstance(tree, tuple):
        entries = {str(number): each for number, each in enumerate(tree)}
        entries |= zip(getattr(tree, "_fields", ()), tree, strict=False)
        inputs, target = 0 if inputs is None else inputs, 1 if target is None else target
    elif isinstance(tree, Mapping):
        entries = {name: tree[name] for name in sorted(tree) if not name.startswith("_")}
        target = _usual_target(entries) if target is None else target
        inputs = _usual_inputs(entries, str(target)) if inputs is None else inputs
    else:
        raise UsageError("model=supervised needs examples that are tuples or dictionaries.")

    def entry(name: Key, key: str = "model.input") -> Any:
        if str(name) not in entries:
            raise UsageError(f"{key}={name} is not in the batch. {suggest(str(name), entries)}")
        return entries[str(name)]

    if _is_text(wanted := entry(target, "model.target")):
        raise UsageError(f"model.target={target} is text. Have the dataset give class numbers.")
    if isinstance(inputs, Mapping):
        return Selection((), {name: entry(each) for name, each in inputs.items()}, wanted)
    listed = inputs if isinstance(inputs, tuple | list) else (inputs,)
    return Selection(tuple(map(entry, listed)), {}, wanted)


def _usual_target(entries: Mapping[str, Any]) -> str:
    if len(found := [name for name in _TARGETS if name in entries]) != 1:
        choices = [name for name in entries if name != "weight"]
        raise UsageError(f"Add model.target=… to say what is predicted: {listing(choices)}.")
    return found[0]


def _usual_inputs(entries: Mapping[str, Any], target: str) -> Inputs:
    others = [name for name in entries if name not in (target, *_BOOKKEEPING)]
    found = [name for name in others if not _is_text(entries[name])] or others
    if "input_ids" in found:  # A tokenizer names its columns after the network's arguments.
        return {name: name for name in found}
    if len(found) != 1:
        raise UsageError(
            f"Add model.input=… to say what the network takes, or model.input=[…] for several: "
            f"{listing(found or [target])}."
        )
    return found[0]


def _is_text(column: Any) -> bool:
    return isinstance(column, list) or tuple(getattr(column, "shape", ()))[1:] == (0,)


def is_pictures(column: Any) -> bool:
    """Says whether a column is uint8, with four axes of which the last or second is channels."""
    is_bytes = str(getattr(column, "dtype", "")).endswith("uint8")
    return is_bytes and column.ndim == 4 and any(column.shape[n] in _CHANNELS for n in (1, 3))


def as_floats(xp: Any, column: Any, channel_axis: int) -> Any:
    """Scales pictures to [0, 1], with their channels on `channel_axis`. Other columns are kept."""
    if not is_pictures(column):
        return column
    return xp.moveaxis(column, 3 if column.shape[3] in _CHANNELS else 1, channel_axis) / 255
