"""Turns the weights of a model's original release into an export, for `convert`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinstep.config.components import Component, locate
from twinstep.config.composer import Composer
from twinstep.config.overrides import destination, normalised, parse
from twinstep.config.serialization import to_dict
from twinstep.config.validation import is_url
from twinstep.contracts.backend import backend_module
from twinstep.contracts.capabilities import Converted
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.tensors import Shape
from twinstep.errors import RunError, UsageError, listing
from twinstep.inference.request import NO_DATA
from twinstep.model.names import select
from twinstep.runs.exports import write_export
from twinstep.runs.weights import HUB, check_location, download


def convert(
    composer: Composer, model: str, location: str, overrides: Sequence[str], output: Path
) -> int:
    """Writes the export, and returns how many tensors it has."""
    overrides = [normalised(line) for line in overrides]
    given = {}
    for override in map(parse, overrides):
        if not (key := destination(override)).startswith("model."):
            raise UsageError(f"{override.input_line} has no effect here. Only model.KEY=… does.")
        given[key.removeprefix("model.")] = override.value()
    kind = locate(composer.target("model", model))
    if not (isinstance(kind, type) and issubclass(kind, Definition)):
        raise UsageError(f"{model} has no released format to convert.")
    converted = kind.convert_given(_fetched(location, kind), given)
    component = _as_component(converted.definition)
    if overrides:
        base = {"model": to_dict(component), "dataset": dict(NO_DATA)}
        component = composer.config(overrides, base).model
        _check_still_fits(component.build(), converted, overrides)
    card = {"model": to_dict(component), "facts": dict(converted.facts)}
    try:
        write_export(output, card, converted.weights, None)
    except OSError as error:
        raise RunError(f"{output} cannot be written: {error.strerror}.") from None
    return len(converted.weights)


def _fetched(location: str, kind: type[Definition]) -> Path:
    if location.startswith(HUB):
        name, patterns = location.removeprefix(HUB).strip("/"), kind.released_files
        if kind.released_in and "/" not in name:
            location = f"{kind.released_in}/{name}"
        if not (path := download(location, ["", *patterns])).exists():
            raise UsageError(f"{location} is no file, nor a folder with: {listing(patterns)}.")
        return path
    if is_url(location):
        raise UsageError(f"FILE={location}: the only URL understood is {HUB}owner/repo[/path].")
    check_location(location, "FILE")
    return Path(location)


def _as_component(definition: Any) -> Component:
    fields = dataclasses.fields(definition)
    return Component(
        target=f"{type(definition).__module__}.{type(definition).__name__}",
        settings={each.name: getattr(definition, each.name) for each in fields},
    )


def _check_still_fits(changed: Definition, converted: Converted, overrides: Sequence[str]) -> None:
    before, after = (_shapes(each, converted.facts) for each in (converted.definition, changed))
    if names := sorted({name for name, _ in before.items() ^ after.items()}):
        raise UsageError(
            f"With {' '.join(overrides)}, the weights no longer fit the model: {listing(names)}."
        )


def _shapes(definition: Definition, facts: Facts) -> dict[str, Shape]:
    """Leaves out the `fixed` networks, such as a VAE, whose weights come from elsewhere."""
    model = definition.for_prediction().for_data(facts)
    shapes = _all_shapes(model, facts)
    fixed = select(shapes, model.fixed, "The model's `fixed`")
    return {name: shape for name, shape in shapes.items() if name not in fixed}


def _all_shapes(model: Definition, facts: Facts) -> dict[str, Shape]:
    if "lightning" in model.backends():
        return backend_module("lightning", "modules").tensor_shapes(lambda: model.torch(facts))
    return backend_module("jax", "modules").parameter_shapes(lambda rngs: model.flax(facts, rngs))
