"""Tells what kind of thing a `_target_` is, without importing its framework."""

import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any, TypeGuard

from twinstep.host import packages

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_NETWORKS = ("torch.nn.modules.module.Module", "flax.nnx.module.Module", "flax.linen.module.Module")


def derives_from(target: Any, *bases: str) -> bool:
    """Says whether `target` is a class with one of `bases`, which are given by their full names."""
    mro = target.__mro__ if isinstance(target, type) else ()
    return any(f"{each.__module__}.{each.__qualname__}" in bases for each in mro)


def is_own(target: Any) -> bool:
    return packages.is_own(getattr(target, "__module__", None) or "")


def is_controller(target: Any) -> bool:
    return derives_from(target, "twinstep.contracts.callbacks.Controller")


def is_network(target: Any) -> bool:
    return derives_from(target, *_NETWORKS)


def is_loader(target: Any) -> bool:
    return derives_from(target, "torch.utils.data.dataloader.DataLoader")


def is_lightnings(target: Any) -> bool:
    """Says whether `target` is a `LightningModule` or a `LightningDataModule`."""
    return hasattr(target, "train_dataloader")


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


@functools.cache
def builds_targets_itself(target: Any) -> bool:
    """Says whether a class that was written for Twinstep may expect its targets unbuilt.

    In release 1 it had to. The sign is `_target_` or `instantiate` in the code of its module, or of
    a module of the user's that it imports from.
    """
    if is_own(target) or is_written_for_hydra(target):
        return False
    homes = {inspect.getmodule(each) for each in getattr(target, "__mro__", [target])}
    homes = set(filter(_is_users, homes))
    homes |= {inspect.getmodule(each) for home in homes for each in vars(home).values()}
    sources = (Path(home.__file__).read_bytes() for home in filter(_is_users, homes))
    return any(
        re.search(rb"""instantiate\b|["']_target_["']|\._target_\b(?!=)""", each)
        for each in sources
    )


def _is_users(module: Any) -> TypeGuard[Any]:
    path = Path(getattr(module, "__file__", None) or "")
    is_source = path.suffix == ".py" and path.is_file()
    return is_source and not packages.is_own(module.__name__) and not packages.is_library(path)


def is_written_for_hydra(target: Any) -> bool:
    """Says whether `target` gets its arguments as Hydra gives them, whatever their annotations.

    These are Lightning's and Linen's classes, and factories. A definition, a plain module or a
    plain dataset is written for Twinstep, and may rely on its annotations being applied.
    """
    if inspect.isfunction(target) or inspect.ismethod(target):
        return is_datamodule(target) or "split" not in inspect.signature(target).parameters
    return is_lightnings(target) or derives_from(target, "flax.linen.module.Module")
