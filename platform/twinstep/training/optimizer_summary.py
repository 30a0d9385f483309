"""Says how many parameters train, and with which optimizers."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from twinstep import terminal
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.optimizer_config import MAIN
from twinstep.errors import listing

_log = logging.getLogger("twinstep")


def show_trained(module_spec: ModuleSpec, optimization: OptimizationPlan) -> None:
    total, phases = _count(module_spec, module_spec.parameters), defaultdict(list)
    for name, stage in optimization.stages.items():
        phases[_count(module_spec, optimization.trained_in(stage))].append(name)
    for trained, names in phases.items():
        when = f" in {', '.join(names)}" if len(phases) > 1 else ""
        terminal.say(f"{trained:,} train and {total - trained:,} are frozen{when}")
    show_optimizers(describe_optimizers(module_spec, optimization))
    for group in optimization.groups:
        _log.info("%s has %s for: %s", group.key, group.rule.name, " ".join(group.parameters))


def describe_optimizers(
    module_spec: ModuleSpec, optimization: OptimizationPlan
) -> list[dict[str, Any]]:
    """Says which optimizer trains which parameters, as JSON."""
    return [
        {
            "update": group.update,
            "group": group.name,
            "name": group.rule.name,
            "count": _count(module_spec, group.parameters),
            "parameters": sorted(group.parameters),
            "outline": _outline(module_spec, set(group.parameters)),
        }
        for group in optimization.groups
    ]


def show_optimizers(described: list[dict[str, Any]]) -> bool:
    """Prints a line for each if there are groups or Muon, and says whether it did."""
    is_divided = any(each["group"] or each["name"] == "muon" for each in described)
    for each in described if is_divided else ():
        owners = [f"the group {each['group']}"] * bool(each["group"])
        owners += [f"the update {each['update']}"] * (each["update"] != MAIN)
        where = f" in {' of '.join(owners)}" if owners else ""
        terminal.say(f"{each['name']} has {each['count']:,}{where}: {each['outline']}")
    return is_divided


def _count(module_spec: ModuleSpec, names: Iterable[str]) -> int:
    return sum(math.prod(module_spec.parameters[name]) for name in names)


def _outline(module_spec: ModuleSpec, names: set[str]) -> str:
    """Lists the matrices among `names`, with `*` for a layer's number if all are there."""
    alike, shown = defaultdict(set), []
    for name, shape in module_spec.parameters.items():
        if len(shape) > 1 and not name.endswith("bias"):
            alike[re.sub(r"(?<![^._])\d+(?=\.)", "*", name)].add(name)
    for pattern, members in sorted(alike.items()):
        shown += [pattern] if len(members) > 1 and members <= names else sorted(members & names)
    rest = sorted(names.difference(*alike.values()))
    vectors = f"{len(rest)} biases, scales and the like" if len(rest) > 1 else listing(rest)
    matrices = listing((re.sub(r"\.(weight|kernel)$", "", name) for name in shown), 6)
    return "; ".join(filter(None, (matrices, vectors)))
