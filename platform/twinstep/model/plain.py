"""Wraps a user's model that is just one Flax NNX or torch module in a `Definition`."""

from typing import Any

from twinstep.config.built_types import type_built_by
from twinstep.config.components import Component
from twinstep.config.kinds import derives_from, is_for_trainer
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.errors import UsageError
from twinstep.model.arguments import from_facts
from twinstep.model.lightning import LightningModel

_BACKENDS = {
    "flax.nnx.module": "jax",
    "flax.linen.module": "jax",
    "torch.nn.modules.module": "lightning",
}


def as_definition(component: Component) -> Definition:
    kind = type_built_by(component)
    if issubclass(kind, Definition):
        return component.build()
    if derives_from(kind, "flax.linen.module.Module"):
        from twinstep.model.linen import LinenModel  # It is a subclass of `PlainModule`.

        return LinenModel(component)
    if is_for_trainer(kind):
        return LightningModel(component, kind)
    return PlainModule(component)


class PlainModule(Definition):
    """Builds a plain module. Arguments that the config omits come from the dataset's facts."""

    def __init__(self, component: Component) -> None:
        self._component = component
        module = type_built_by(component)
        bases = [base.__module__ for base in getattr(module, "__mro__", ())]
        self._backends = [backend for base, backend in _BACKENDS.items() if base in bases]
        if not self._backends:
            raise UsageError(
                f"model._target_={component.target} should be a twinstep.Definition, "
                "a flax.nnx.Module or a torch.nn.Module."
            )
        for declared in ("knobs", "limits"):
            setattr(self, declared, getattr(module, declared, {}))
        vars(self)["spans_batch"] = getattr(module, "spans_batch", None)

    def backends(self) -> list[str]:
        return self._backends

    def flax(self, facts: Facts, rngs: Any) -> Any:
        return self._build({**facts, "rngs": rngs})

    def torch(self, facts: Facts) -> Any:
        return self._build(facts)

    def _build(self, known: Facts) -> Any:
        return self._component.build(**from_facts(self._component, known))
