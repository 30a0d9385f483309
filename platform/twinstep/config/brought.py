"""Leaves to the user's classes the settings that they bring themselves.

A `LightningModule` brings an optimizer, and a `DataLoader` its batch size and workers.
"""

import copy
import inspect
import typing
from collections.abc import Callable
from typing import Any

from twinstep.config.components import DIRECTIVES, Component, locate
from twinstep.config.fields import REQUIRED, fields_of
from twinstep.config.kinds import derives_from, is_datamodule, is_network
from twinstep.config.serialization import flatten
from twinstep.contracts.model import Definition
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.seeding import seeded
from twinstep.errors import UsageError

_SPLITS = "twinstep.datasets.Splits"
_SUPERVISED, _TORCH = "twinstep.supervised.definition.Supervised", "torch.nn.modules.module.Module"
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_OURS = ("lr", "weight_decay", "betas", "eps", "momentum", "no_decay", "lr_scales")
_built_types: dict[str, type] = {}


def defer_to_users_code(values: dict[str, Any], model: Callable[[], Component]) -> None:
    """Fills the keys that `values` leaves unset, and that its model or its data decides.

    `model` is only called for a factory whose annotation does not say what it makes.
    """
    backend, optimizer = _group(values, "backend"), _group(values, "optimizer")
    for group in (backend, optimizer):
        if group.get("name") is None:  # This is what `auto` leaves.
            group.pop("name", None)
    target = _target_of(values.get("model"))
    kind = target and (_declared_type(target) or type_built_by(model()))
    if "name" not in backend and derives_from(_network_of(kind, values, model), _TORCH):
        backend["name"] = "lightning"
    if is_for_trainer(kind):
        _defer_to_module(values, optimizer, kind)
    dataset = values.get("dataset")
    if isinstance(dataset, dict) and "_target_" not in dataset and "train" in dataset:
        dataset["_target_"] = _SPLITS
    if (target := _target_of(dataset)) and _may_bring_loaders(target):
        values["dataset"].setdefault("workers", _default_workers(target))
        _group(values, "schedule").setdefault("batch_size", 0)


def _network_of(kind: Any, values: dict[str, Any], model: Callable[[], Component]) -> Any:
    """Returns the class of the module that would be trained, if that can be known."""
    if not derives_from(kind, _SUPERVISED):
        return kind
    if not (target := _target_of(values["model"].get("network"))):
        return None
    if declared := _declared_type(target, or_base=True):
        return declared
    node = dict(model().settings["network"])
    directives = {key: node.pop(key) for key in DIRECTIVES if key in node}
    network = Component(target=node.pop("_target_"), settings=node, directives=directives)
    return None if _lacking(network) else type_built_by(network)


def _defer_to_module(values: dict[str, Any], optimizer: dict[str, Any], kind: Any) -> None:
    if overrides(kind, "train_dataloader") and set(_group(values, "dataset")) <= {"workers"}:
        values["dataset"] |= copy.deepcopy(values["model"])
    if overrides(kind, "configure_optimizers") and "name" not in optimizer:
        optimizer["name"] = OWN
        if key := next((each for each in _OURS if each in optimizer), None):
            raise UsageError(
                f"optimizer.{key} has no effect, because {kind.__name__} has configure_optimizers. "
                "Change the model's own setting, or replace its optimizer with optimizer=adamw."
            )


def has_own_data(model: Any, target: Any = None) -> bool:
    """Says whether a model's settings, or the `target` that replaces theirs, bring a loader."""
    return overrides(_target_of({"_target_": target} if target else model), "train_dataloader")


def _group(values: dict[str, Any], key: str) -> dict[str, Any]:
    if values.get(key) is None:
        values[key] = {}
    return values[key] if isinstance(values[key], dict) else {}  # Validation reports the rest.


def _target_of(node: Any) -> Any:
    target = node.get("_target_") if isinstance(node, dict) else None
    return locate(target) if isinstance(target, str) and "${" not in target else None


def _may_bring_loaders(target: Any) -> bool:
    if is_datamodule(target) or hasattr(target, "train_dataloader") or target is locate(_SPLITS):
        return True
    return not isinstance(target, type) and "split" not in fields_of(target)


def _default_workers(target: Any) -> Any:
    field = fields_of(target).get("workers")
    return None if field is None or field.default is REQUIRED else field.default


def _declared_type(target: Any, or_base: bool = False) -> type | None:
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
    if declared := _declared_type(target):
        return declared
    lacking = _lacking(component)
    if "rngs" in lacking:
        return typing.cast(type, locate("flax.nnx.Module"))
    if lacking and (base := _declared_type(target, or_base=True)):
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


def is_for_trainer(kind: Any) -> bool:
    """Says whether a class is a `LightningModule` whose `forward` is not a plain module's."""
    if not is_lightning_module(kind):
        return False
    arguments = inspect.signature(kind.forward).parameters
    is_plain = overrides(kind, "forward") and len(arguments) == 3
    return not (is_plain and ("knobs" in arguments or not overrides(kind, "training_step")))


def is_lightning_module(kind: Any) -> bool:
    return derives_from(kind, *(f"{each}.core.module.LightningModule" for each in _LIGHTNING))


def overrides(owner: Any, hook: str) -> bool:
    """Says whether a class or an object has a hook that is not Lightning's default."""
    found = getattr(owner, hook, None)
    defaults = tuple(f"{each}.core.{part}" for each in _LIGHTNING for part in ("hooks", "module"))
    name, home = (getattr(found, key, None) or "" for key in ("__qualname__", "__module__"))
    # The loaders of `from_datasets` are local functions of Lightning's.
    is_default = home in defaults or (name.startswith("LightningDataModule.") and "<" not in name)
    return found is not None and not is_default


def expected_workers(dataset: Component) -> int:
    """Returns the workers of each rank, as far as the settings show them."""
    if (workers := getattr(dataset, "workers", None)) is not None:
        return int(workers)
    found = (v for k, v in flatten(dataset.settings).items() if k.endswith("num_workers"))
    return max((each for each in found if isinstance(each, int)), default=0)
