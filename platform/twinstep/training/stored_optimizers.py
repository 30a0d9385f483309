"""Records in a checkpoint which optimizer each parameter has, and compares a run's with that."""

from collections.abc import Mapping
from typing import Any

from twinstep.contracts.optimization import OptimizationPlan
from twinstep.errors import UsageError


def manifest_entries(optimization: OptimizationPlan) -> dict[str, dict[str, str]]:
    """Names each update's optimizer, and that of each parameter which has another."""
    updates = optimization.updates.values()
    return {
        "optimizers": {update.name: update.rule.name for update in updates},
        "other_optimizers": {
            name: group.rule.name
            for update in updates
            for name, group in update.parameters.items()
            if group.rule.name != update.rule.name
        },
    }


def check_same_optimizers(
    manifest: Mapping[str, Any],
    optimization: OptimizationPlan,
    stored_as: Mapping[str, str],
    subject: str,
    advice: str,
) -> None:
    """Raises `UsageError` if a parameter would continue from another optimizer's state.

    `stored_as` maps the parameters that have state in the checkpoint to their names there.
    """
    others = manifest.get("other_optimizers", {})
    for update in optimization.updates.values():
        usual = manifest["optimizers"].get(update.name, update.rule.name)
        for name, group in update.parameters.items():
            now = group.rule.name
            if name in stored_as and (before := others.get(stored_as[name], usual)) != now:
                raise UsageError(
                    f"{subject} holds the state of {before}, which {now} cannot continue for "
                    f"{name}. {advice}"
                )
