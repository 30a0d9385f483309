"""Finds the class of the model that a `_target_` makes, which may be a factory."""

import inspect
import typing
from typing import Any

from twinstep.config.components import Component, locate
from twinstep.config.fields import REQUIRED, fields_of
from twinstep.config.kinds import is_network
from twinstep.contracts.model import Definition
from twinstep.contracts.seeding import seeded
from twinstep.errors import UsageError

_built_types: dict[str, type] = {}


def declared_type(target: Any, or_base: bool = False) -> type | None:
    """Returns the class that a target makes, if that is known without calling it."""
    if isinstance(target, type):
        return target
    try:
        returned = typing.get_type_hints(target).get("return")
    except (NameError, TypeError):
        returned = None
    if inspect.ismethod(target) and is_network(target.__self__) and returned in (None, typing.Self):
        return typing.cast(type, target.__self__)
    # A base class such as `nn.Module` leaves open what the factory really makes.
    is_base = getattr(returned, "__name__", "") in ("Module", "LightningModule")
    is_model = isinstance(returned, type) and (
        is_network(returned) or issubclass(returned, Definition)
    )
    return returned if is_model and (or_base or not is_base) else None


def type_built_by(component: Component) -> type:
    """Returns the class of a model. A factory that does not declare it is called, once."""
    target = locate(component.target)
    if declared := declared_type(target):
        return declared
    lacking = _lacking(component)
    if "rngs" in lacking:
        return typing.cast(type, locate("flax.nnx.Module"))
    if lacking and (base := declared_type(target, or_base=True)):
        return base
    if lacking:
        raise UsageError(
            f"model.{lacking[0]} is needed. To take it from the dataset's facts, annotate "
            f"{component.target} with the class that it returns."
        )
    if (key := repr(component)) not in _built_types:
        with seeded(0):
            _built_types[key] = type(component.build())
    return _built_types[key]


def _lacking(component: Component) -> list[str]:
    """Lists the required arguments that a component's settings omit."""
    fields = list(fields_of(locate(component.target)).items())
    return [
        key
        for key, field in fields[len(component.directives.get("_args_", ())) :]
        if field.default is REQUIRED and field.name not in component.settings
    ]
