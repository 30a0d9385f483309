"""A user's model that is just one Flax NNX or torch module."""

from typing import Any

from twinstep.config.reading import REQUIRED, slots
from twinstep.config.types import Component, locate
from twinstep.data.dataset import Facts
from twinstep.errors import UsageError, listing
from twinstep.model.definition import Definition

_BACKENDS = {"flax.nnx.module": "jax", "torch.nn.modules.module": "lightning"}


def as_definition(component: Component) -> Definition:
    target = locate(component.target)
    if isinstance(target, type) and issubclass(target, Definition):
        return component.build()
    return PlainModule(component)


class PlainModule(Definition):
    """Constructor arguments that the config omits are taken from the dataset's facts."""

    def __init__(self, component: Component) -> None:
        self._component = component
        module = locate(component.target)
        bases = [base.__module__ for base in getattr(module, "__mro__", ())]
        self._backends = [backend for base, backend in _BACKENDS.items() if base in bases]
        if not self._backends:
            raise UsageError(
                f"model._target_={component.target} should be a twinstep.Definition, "
                "a flax.nnx.Module or a torch.nn.Module."
            )
        for declared in ("knobs", "limits"):
            setattr(self, declared, getattr(module, declared, {}))

    def backends(self) -> list[str]:
        return self._backends

    def flax(self, facts: Facts, rngs: Any) -> Any:
        return self._build({**facts, "rngs": rngs})

    def torch(self, facts: Facts) -> Any:
        return self._build(facts)

    def _build(self, known: Facts) -> Any:
        supplied = {}
        for key, slot in slots(locate(self._component.target)).items():
            if slot.name in self._component.settings:
                continue
            if key in known:
                supplied[slot.name] = known[key]
            elif slot.default is REQUIRED:
                raise UsageError(
                    f"model.{key} is needed, and is not among the dataset's facts "
                    f"({listing(known) or 'it has none'}). Add model.{key}=…"
                )
        return self._component.build(**supplied)
