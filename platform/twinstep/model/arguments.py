"""Takes the arguments that a model's config omits from the dataset's facts."""

from typing import Any

from twinstep.config.components import Component, locate
from twinstep.config.fields import REQUIRED, fields_of
from twinstep.contracts.data import Facts
from twinstep.errors import UsageError, listing


def from_facts(component: Component, known: Facts, only_required: bool = False) -> dict[str, Any]:
    supplied = {}
    for key, field in fields_of(locate(component.target)).items():
        if field.name in component.settings or (only_required and field.default is not REQUIRED):
            continue
        if key in known:
            supplied[field.name] = known[key]
        elif field.default is REQUIRED:
            raise UsageError(
                f"model.{key} is needed, and is not among the dataset's facts "
                f"({listing(known) or 'it has none'}). Add model.{key}=…"
            )
    return supplied
