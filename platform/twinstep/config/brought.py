"""Leaves to the user's classes the settings that they bring themselves.

A torch module brings its backend, a `LightningModule` an optimizer, and a `DataLoader` its batch
size and workers.
"""

import contextlib
import copy
from typing import Any

from omegaconf import OmegaConf

from twinstep.config.built_types import declared_type, type_built_by
from twinstep.config.components import DIRECTIVES, Component, locate
from twinstep.config.fields import REQUIRED, fields_of
from twinstep.config.interpolation import resolved
from twinstep.config.kinds import (
    derives_from,
    is_datamodule,
    is_for_trainer,
    is_lightnings,
    overrides,
)
from twinstep.config.schema import Config
from twinstep.config.serialization import add_defaults, flatten
from twinstep.config.validation import from_dict
from twinstep.contracts.model import Definition
from twinstep.contracts.optimizer_config import OWN
from twinstep.errors import UsageError

_SPLITS = "twinstep.datasets.Splits"
_MIXTURE = "twinstep.data.mixture.dataset.Mixture"
_SUPERVISED = "twinstep.supervised.definition.Supervised"
_OURS = ("lr", "weight_decay", "betas", "eps", "momentum", "no_decay", "lr_scales")


def defer_to_users_code(values: dict[str, Any]) -> None:
    """Fills the keys that an unresolved config leaves unset, and that its model or data decides."""
    backend, optimizer = _group(values, "backend"), _group(values, "optimizer")
    for group in (backend, optimizer):
        if group.get("name") is None:  # This is what `auto` leaves.
            group.pop("name", None)
    kind = _class_of_model(values)
    if derives_from(kind, "torch.nn.modules.module.Module") or _has_only_a_torch_twin(kind):
        backend.setdefault("name", "lightning")
    if is_for_trainer(kind) and not derives_from(_target_in(values, "model"), _SUPERVISED):
        _defer_to_module(values, optimizer, kind)
    _choose_splits(values.get("dataset"))
    if derives_from(target := _target_in(values, "dataset"), _MIXTURE):
        for source in _group(values["dataset"], "sources").values():
            _choose_splits(source)
    if target and _may_bring_loaders(target):
        _group(values, "dataset").setdefault("workers", _default_workers(target))
        _group(values, "schedule").setdefault("batch_size", 0)


def _choose_splits(dataset: Any) -> None:
    if isinstance(dataset, dict) and "_target_" not in dataset and "train" in dataset:
        dataset["_target_"] = _SPLITS


def _has_only_a_torch_twin(kind: type | None) -> bool:
    if not (kind and issubclass(kind, Definition)):
        return False
    return kind.flax is Definition.flax and kind.torch is not Definition.torch


def _class_of_model(values: dict[str, Any]) -> type | None:
    """Returns the class of the model, or of `model=supervised`'s network, if it can be known.

    A sweep may have yet to give an argument. Any other mistake is reported by the validation.
    """
    if not (target := _target_in(values, "model")):
        return None
    with contextlib.suppress(UsageError):
        if not derives_from(target, _SUPERVISED):
            return declared_type(target) or type_built_by(_model_in(values))
        node = dict(_model_in(values).settings["network"])
        directives = {key: node.pop(key) for key in DIRECTIVES if key in node}
        network = Component(target=node.pop("_target_"), settings=node, directives=directives)
        return declared_type(locate(network.target), or_base=True) or type_built_by(network)
    return None


def _model_in(values: dict[str, Any]) -> Component:
    add_defaults(Config, complete := copy.deepcopy(values))
    return from_dict(Component, resolved(OmegaConf.create(complete), "model"), "model")


def _target_in(values: dict[str, Any], key: str) -> Any:
    node = values.get(key)
    name = node.get("_target_") if isinstance(node, dict) else node
    if isinstance(name, str) and "${" in name:
        config = OmegaConf.create(values)
        name = OmegaConf.select(config, f"{key}._target_", throw_on_resolution_failure=False)
    elif not isinstance(node, dict):
        return None
    return locate(name) if isinstance(name, str) else None


def _defer_to_module(values: dict[str, Any], optimizer: dict[str, Any], kind: Any) -> None:
    if overrides(kind, "train_dataloader") and _is_unset(values, "dataset"):
        values["dataset"] |= copy.deepcopy(values["model"])
    if overrides(kind, "configure_optimizers") and "name" not in optimizer:
        optimizer["name"] = OWN
        if key := next((each for each in _OURS if each in optimizer), None):
            raise UsageError(
                f"optimizer.{key} has no effect, because {kind.__name__} has configure_optimizers. "
                "Change the model's own setting, or replace its optimizer with optimizer=adamw."
            )


def _is_unset(values: dict[str, Any], key: str) -> bool:
    return _group(values, key) is values[key] and set(values[key]) <= {"workers"}


def has_own_data(values: dict[str, Any]) -> bool:
    """Says whether an unresolved config's model is a class with a `train_dataloader`."""
    return overrides(_target_in(values, "model"), "train_dataloader")


def _group(values: dict[str, Any], key: str) -> dict[str, Any]:
    if values.get(key) is None:
        values[key] = {}
    return values[key] if isinstance(values[key], dict) else {}  # Validation reports the rest.


def _may_bring_loaders(target: Any) -> bool:
    if is_datamodule(target) or is_lightnings(target) or target is locate(_SPLITS):
        return True
    return not isinstance(target, type) and "split" not in fields_of(target)


def _default_workers(target: Any) -> Any:
    field = fields_of(target).get("workers")
    return None if field is None or field.default is REQUIRED else field.default


def expected_workers(dataset: Component) -> int:
    """Returns the workers of each rank, as far as the settings show them."""
    if (workers := getattr(dataset, "workers", None)) is not None:
        return int(workers)
    found = (v for k, v in flatten(dataset.settings).items() if k.endswith("num_workers"))
    return max((each for each in found if isinstance(each, int)), default=0)
