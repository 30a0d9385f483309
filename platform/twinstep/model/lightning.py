"""Wraps a user's `LightningModule` in a `Definition`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

from twinstep.config.components import Component
from twinstep.config.kinds import overrides
from twinstep.contracts.backend import backend_module
from twinstep.contracts.data import Facts
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.model.arguments import from_facts


class LightningModel(HookedModel):
    def __init__(
        self, component: Component, kind: type, situation: Situation | None = None
    ) -> None:
        self._component, self._kind, self._situation = component, kind, situation or Situation()
        _adapters().check_class(kind)

    def backends(self) -> list[str]:
        return ["lightning"]

    def has(self, hook: str) -> bool:
        return overrides(self._kind, hook)

    def situated(self, situation: Situation) -> Self:
        return type(self)(self._component, self._kind, situation)

    def torch(self, facts: Facts) -> Any:
        # The module knows nothing of facts, so they replace none of its defaults.
        module = self._component.build(**from_facts(self._component, facts, only_required=True))
        return _adapters().ModuleAdapter(module, self._situation, facts)

    def collate(self, examples: Sequence[Any]) -> Any:
        return _adapters().default_collate(list(examples))


def _adapters() -> ModuleType:
    return backend_module("lightning", "lightning_module")
