"""Tells what kind of thing a `_target_` is, without importing its framework."""

import inspect
import sys
from typing import Any

from twinstep.host import packages

_NETWORKS = ("torch.nn.modules.module.Module", "flax.nnx.module.Module", "flax.linen.module.Module")


def derives_from(target: Any, *bases: str) -> bool:
    """Says whether `target` is a class with one of `bases`, which are given by their full names."""
    mro = target.__mro__ if isinstance(target, type) else ()
    return any(f"{each.__module__}.{each.__qualname__}" in bases for each in mro)


def is_own(target: Any) -> bool:
    return packages.is_own(getattr(target, "__module__", None) or "")


def is_network(target: Any) -> bool:
    return derives_from(target, *_NETWORKS)


def is_loader(target: Any) -> bool:
    return derives_from(target, "torch.utils.data.dataloader.DataLoader")


def is_lightnings(target: Any) -> bool:
    """Says whether `target` is a `LightningModule` or a `LightningDataModule`."""
    return hasattr(target, "train_dataloader")


def is_datamodule(target: Any) -> bool:
    """Says whether `target` is a `LightningDataModule`, or a factory that is known to make one."""
    returned = getattr(target, "__annotations__", {}).get("return")
    if isinstance(returned, str):
        returned = getattr(target, "__globals__", {}).get(returned)
    made = (target, returned, getattr(target, "__self__", None))
    return any(is_lightnings(each) and not is_network(each) for each in made)


def uses_omegaconf(target: Any) -> bool:
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    return hasattr(module, "OmegaConf") or hasattr(module, "omegaconf")


def is_written_for_hydra(target: Any) -> bool:
    """Says whether `target` gets its arguments as Hydra gives them, whatever their annotations.

    These are Lightning's and Linen's classes, and factories. A definition, a plain module or a
    plain dataset is written for Twinstep, and may rely on its annotations being applied.
    """
    if inspect.isfunction(target) or inspect.ismethod(target):
        return is_datamodule(target) or "split" not in inspect.signature(target).parameters
    return is_lightnings(target) or derives_from(target, "flax.linen.module.Module")
