"""Wraps a user's model that is just one Flax Linen module in a `Definition`."""

from typing import Any

from twinstep.config.components import Component, locate
from twinstep.contracts.backend import backend_module
from twinstep.contracts.data import Facts
from twinstep.model.examples import KnowsColumns, example_batch
from twinstep.model.modes import refuse_set_modes, required_modes
from twinstep.model.plain import PlainModule


class LinenModel(KnowsColumns, PlainModule):
    """Builds a Linen module as a plain one, and initialises it on a batch of zeros."""

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        refuse_set_modes(locate(component.target), component.settings, "model")

    def flax(self, facts: Facts, rngs: Any) -> Any:
        modes = required_modes(locate(self._component.target))
        known = {name: each for name, each in facts.items() if name not in ("name", "parent")}
        module, linen = self._build(known | modes), backend_module("jax", "linen")
        return linen.plain_twin(module, example_batch(facts), self.knobs, rngs)
