"""Opens a `LightningDataModule`, or whatever a factory function returns."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from twinstep.config.components import Component
from twinstep.config.kinds import is_loader, overrides
from twinstep.contracts.data import Data, Dataset, Facts
from twinstep.contracts.hooks import Once
from twinstep.contracts.seeding import built_with_seed, seeded
from twinstep.data.loaders.loader import Loader
from twinstep.data.loaders.splits import as_loader, opened
from twinstep.errors import Unsupported, UsageError
from twinstep.host import opened_files

_SPLITS = ("train", "val", "test", "predict")
_MOST_NAMES = 100_000
_NOT_FACTS = ("num_workers", "workers", "prefetch_factor")

Loaders = Loader | dict[str, Loader]


@dataclass(frozen=True)
class Built(Dataset):
    """Builds a datamodule, or splits as a tuple or a dictionary, or the training split alone."""

    component: Component
    seed: int | None
    once: Once | None = None

    def open(self) -> Data:
        with opened_files.watching() as paths:
            found = built_with_seed(self.seed, self.component.build)
            paths.update(v for v in self.component.settings.values() if isinstance(v, str))
            if isinstance(found, Dataset):
                return found.open()
            if hasattr(found, "train_dataloader"):
                return self._of_datamodule(found, paths)
            splits = self._by_name(found)
            further = {name: functools.partial(_of_factory, splits[name], name) for name in splits}
            train = as_loader(splits["train"], "train")
            del further["train"]
            val = further.pop("val", lambda: None)()
            return opened(train, val, further, paths)

    def _by_name(self, found: Any) -> dict[str, Any]:
        if isinstance(found, tuple) and len(found) <= len(_SPLITS):
            found = dict(zip(_SPLITS, found, strict=False))
        splits = found if isinstance(found, Mapping) else {"train": found}
        # Without `val`, another name is more likely to be a misspelling of it.
        if "train" not in splits or ("val" not in splits and set(splits) - set(_SPLITS)):
            raise UsageError(
                f"{self.component.target} returns the splits {list(splits)}. It needs train, and "
                "may have val, test and predict. Beside val, it may have any others."
            )
        return {name: each for name, each in splits.items() if each is not None}

    def _of_datamodule(self, module: Any, paths: set[str]) -> Data:
        if overrides(module, "on_exception"):
            raise Unsupported(f"{type(module).__name__}.on_exception")
        module.trainer = _OneDevice(module)
        with seeded(self.seed), opened_files.watching():  # Only one rank sees these files.
            per_node = getattr(module, "prepare_data_per_node", True)
            prepare = getattr(module, "prepare_data", lambda: None)
            self.once(prepare, per_node) if self.once else prepare()
        with seeded(self.seed):
            getattr(module, "setup", lambda stage: None)(stage="fit")
            train = _loader(module, "train")
            val = _loader(module, "val") if overrides(module, "val_dataloader") else None
        if isinstance(train, Mapping):
            raise Unsupported("Training on several loaders", "Join them with ConcatDataset.")
        if train is None:
            raise UsageError(f"{type(module).__name__}.train_dataloader returns no DataLoader.")
        further = {
            name: functools.partial(self._further, module, name)
            for name in _SPLITS[2:]
            if overrides(module, f"{name}_dataloader")
        }
        return opened(train, val, further, paths, _facts(module), module)

    def _further(self, module: Any, split: str) -> Loaders:
        with seeded(self.seed):
            getattr(module, "setup", lambda stage: None)(stage=split)
            if (loader := _loader(module, split)) is None:
                raise UsageError(f"{type(module).__name__}.{split}_dataloader returns nothing.")
        return loader


def _loader(module: Any, split: str) -> Loaders | None:
    found = getattr(module, f"{split}_dataloader")()
    if found is None or (isinstance(found, list | tuple) and not found):
        return None
    return _loaders(found, f"What {type(module).__name__}.{split}_dataloader returns")


def _of_factory(found: Any, split: str) -> Loaders:
    parts = _by_key(found).values() if isinstance(found, list | tuple | Mapping) else ()
    are_loaders = parts and all(is_loader(type(each)) for each in parts)
    return _loaders(found, f"The split {split}") if are_loaders else as_loader(found, split)


def _loaders(found: Any, subject: str) -> Loaders:
    """Takes one `DataLoader`, or several in a dictionary, or in a list that numbers them."""
    if not isinstance(found, list | tuple | Mapping) or not found:
        return Loader.of(found, subject)
    loaders = {key: Loader.of(each, subject) for key, each in _by_key(found).items()}
    return loaders if len(loaders) > 1 else loaders.popitem()[1]


def _by_key(found: Any) -> dict[str, Any]:
    pairs = found.items() if isinstance(found, Mapping) else enumerate(found)
    return {str(key): each for key, each in pairs}


def _facts(module: Any) -> Facts:
    """Returns the whole numbers, and the lists of those or of texts, that a datamodule shows."""
    found = {}
    inherited = {n for base in type(module).__mro__ if _is_lightnings(base) for n in vars(base)}
    for name in set(dir(module)) - inherited - set(_NOT_FACTS):
        with contextlib.suppress(Exception):  # A property may need another stage.
            value: Any = None if name.startswith("_") else getattr(module, name)
            is_list = isinstance(value, list | tuple) and 0 < len(value) <= _MOST_NAMES
            if type(value) is int or (
                is_list and any(all(type(e) is k for e in value) for k in (int, str))
            ):
                found[name] = value
    return dict(sorted(found.items()))


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(("lightning", "pytorch_lightning", "torch."))


class _OneDevice:
    """Stands in for the `Trainer` of a datamodule, whose loaders are to give global batches."""

    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    global_rank = local_rank = node_rank = 0
    is_global_zero = True
    fast_dev_run = sanity_checking = False

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(
            f"A datamodule's self.trainer.{name}, outside its hooks of batch transfer,",
            "Loaders are built once, and read ahead. A dataset's set_epoch(epoch) is called.",
        )
