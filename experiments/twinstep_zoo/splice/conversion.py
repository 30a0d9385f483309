"""Turns SpliceAI's Keras models and the port's checkpoints into definitions with weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Converted, UsageError, terminal
from twinstep.settings import from_dict
from twinstep.weights import Lazy, require_fit
from twinstep_zoo.splice import checkpoints, released
from twinstep_zoo.splice.checkpoints import Checkpoint
from twinstep_zoo.splice.definition import (
    GROUP,
    PUBLISHED,
    SpliceCnn,
    SpliceModel,
    SpliceTransformer,
    Units,
    reach,
)


def convert(path: Path, given: Mapping[str, Any]) -> Converted:
    """Reads either format. `given` has the user's settings, for what a checkpoint does not hold."""
    if released.is_keras(path):
        weights, width, units = released.read(path, GROUP)
        cnn = SpliceCnn(context=reach(units), width=width, **_unless_published(units))
        return _converted(cnn, released.WINDOW, weights, given, path)
    checkpoint = checkpoints.read(path)
    settings, units = checkpoint.settings, _units(checkpoint, given)
    model: SpliceModel
    if checkpoint.positions is None:
        settings |= {"context": reach(units), **_unless_published(units)}
        model, window = from_dict(SpliceCnn, settings, "model"), released.WINDOW
    else:
        settings |= {"context": _context(checkpoint, checkpoint.positions, given)}
        settings |= {"dilations": [dilation for _, dilation in units]}
        model = from_dict(SpliceTransformer, settings, "model")
        window = checkpoint.positions - model.context
    return _converted(model, window, checkpoint.weights, given, checkpoint.file)


def _unless_published(units: Units) -> dict[str, Any]:
    """Spells out only the units that the context does not imply, as the presets do."""
    sizes, dilations = zip(*units, strict=True) if units not in PUBLISHED.values() else ((), ())
    return {"kernel_sizes": sizes, "dilations": dilations}


def _units(checkpoint: Checkpoint, given: Mapping[str, Any]) -> Units:
    sizes = checkpoint.settings["kernel_sizes"]
    dilations = from_dict(tuple[int, ...], given.get("dilations"), "model.dilations")
    if len(dilations) == len(sizes):
        return list(zip(sizes, dilations, strict=True))
    for units in () if dilations else PUBLISHED.values():
        if [size for size, _ in units] == sizes:
            terminal.say(
                f"A checkpoint holds no dilations, so these are the port's for {reach(units):,} "
                f"bases of context: {[dilation for _, dilation in units]}. If you changed them, "
                "add model.dilations=[…]."
            )
            return units
    raise UsageError(
        f"{checkpoint.file} has {len(sizes)} residual units with the kernel sizes {sizes}, but "
        "holds no dilations. Add model.dilations=[…], with one for each unit."
    )


def _context(checkpoint: Checkpoint, positions: int, given: Mapping[str, Any]) -> int:
    """Returns how many of a transformer's positions are context. The others are its window."""
    if "context" in given:
        if (context := from_dict(int, given["context"], "model.context")) < positions:
            return context
    elif (context := positions - released.WINDOW) >= 0 and context % 2 == 0:
        terminal.say(
            f"The port's windows have {released.WINDOW:,} positions, which leaves {context:,} of "
            "the checkpoint's for the context. If you changed that, add model.context=…"
        )
        return context
    raise UsageError(
        f"{checkpoint.file} has {positions:,} positions, but does not say how many of them are "
        "context. Add model.context=…, with a smaller number."
    )


def _converted(
    model: SpliceModel,
    window: int,
    arrays: Mapping[str, np.ndarray],
    given: Mapping[str, Any],
    file: Path,
) -> Converted:
    from twinstep_lightning.modules import tensor_shapes

    # The shapes would still fit with another of these, so nothing later would notice.
    for key in ("heads", "perceiver"):
        if key in given and given[key] != (found := getattr(model, key, given[key])):
            raise UsageError(f"{file} has {key}={found}. Leave model.{key} out.")
    facts = {"window": window, "max_context": model.context}
    weights = {name: Lazy.of(each) for name, each in arrays.items()}
    require_fit(weights, tensor_shapes(lambda: model.torch(facts)), f"The weights of {file}")
    return Converted(model, facts, weights)
