"""Opens a dataset whose splits are separate objects, each a dataset or a `DataLoader`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep.config.components import instantiated, is_node, locate
from twinstep.config.kinds import is_loader
from twinstep.config.serialization import flatten
from twinstep.contracts.data import Data, Dataset, Facts
from twinstep.contracts.seeding import seeded
from twinstep.contracts.settings import SettingError
from twinstep.data.collation import digest
from twinstep.data.loaders.loader import Loader, is_iterable
from twinstep.data.loaders.sampling import Order, Shuffled
from twinstep.errors import UsageError
from twinstep.host import opened_files

Node = dict[str, Any]

_SAMPLED = 32
_LOADER_KEYS = ("collate_fn", "sampler", "batch_sampler", "shuffle", "drop_last")


@dataclass(frozen=True, kw_only=True)
class Splits(Dataset):
    """Takes each split from a target of its own, as `dataset.train._target_=` asks for.

    A split is a dataset with random access, an iterable one, or a `DataLoader`. The other keys are
    for splits that are not `DataLoader`s.
    """

    train: Node
    """Builds the training examples."""
    val: Node | None = None
    """Builds the held-out examples."""
    test: Node | None = None
    """Builds the examples of `eval --split test`."""
    predict: Node | None = None
    """Builds the examples of `predict --split predict`."""
    collate_fn: Node | None = None
    """Names a function, or builds an object, that makes a batch from a list of examples."""
    sampler: Node | None = None
    """Builds the sampler of the training examples. One that lacks an argument gets the dataset."""
    batch_sampler: Node | None = None
    """Builds a sampler of whole training batches, in the same way."""
    shuffle: bool | None = None
    """Shuffles each epoch, as is the default without a sampler. A stream must shuffle itself."""
    drop_last: bool | None = None
    """Drops an epoch's last training batch if it is partial, as is the default."""

    def __post_init__(self) -> None:
        for key in ("train", "val", "test", "predict", *_LOADER_KEYS[:3]):
            if (node := getattr(self, key)) is not None and not is_node(node):
                raise SettingError(f"{key} needs a _target_.")
        excluded = {"batch_sampler": _LOADER_KEYS[1:], "sampler": ("shuffle",)}
        for key, others in excluded.items():
            for other in set(others) - {key} if getattr(self, key) else ():
                if getattr(self, other) is not None:
                    raise SettingError(f"{key} decides the order, so it excludes {other}.")

    def open(self) -> Data:
        """Builds the training and the held-out split."""
        seed = int(np.random.randint(2**31))
        further = {
            name: functools.partial(self._split, name, seed)
            for name in ("test", "predict")
            if getattr(self, name)
        }
        with opened_files.watching() as paths:
            train, val = self._split("train", seed), self.val and self._split("val", seed)
            settings = flatten({"train": self.train, "val": self.val}).values()
            paths.update(each for each in settings if isinstance(each, str))
            return opened(train, val or None, further, paths)

    def _split(self, name: str, seed: int) -> Loader:
        with seeded(seed):  # Each split begins alike, so that all make the same random division.
            found = instantiated(getattr(self, name))
            given = {k: v for k in _LOADER_KEYS if (v := getattr(self, k)) is not None}
            given = given if name == "train" else {k: given[k] for k in {"collate_fn"} & set(given)}
            if given and is_loader(type(found)):
                raise UsageError(
                    f"dataset.{name} is a DataLoader, so dataset.{next(iter(given))} has no effect "
                    "on it. Give that to the DataLoader."
                )
            for key in given.keys() & _LOADER_KEYS[:3]:
                given[key] = _built(given[key], None if key == "collate_fn" else found)
            return as_loader(found, name, **given)


def _built(node: Node, dataset: Any) -> Any:
    """Builds a node. If it lacks an argument, that is the dataset, or else is left to a caller."""
    partial = instantiated(node | {"_partial_": True})
    try:
        inspect.signature(locate(node["_target_"])).bind(*partial.args, **partial.keywords)
    except TypeError:
        return partial if dataset is None else partial(dataset)
    return partial if node.get("_partial_") and dataset is None else partial()


def as_loader(
    found: Any,
    split: str,
    collate_fn: Any = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    shuffle: bool | None = None,
    drop_last: bool = True,
) -> Loader:
    """Takes a `DataLoader` as it is, and gives a dataset Twinstep's usual order."""
    if is_loader(type(found)):
        return Loader.of(found, f"The split {split}")
    trains = split == "train"
    if is_iterable(found):
        if shuffle or sampler is not None or batch_sampler is not None:
            raise UsageError(
                f"{type(found).__name__} can only be iterated, so it cannot be shuffled or sampled."
            )
    elif not (isinstance(found, Sized) and hasattr(found, "__getitem__")):
        raise UsageError(
            f"The split {split} is a {type(found).__name__}. It needs __len__ and __getitem__, or "
            "__iter__."
        )
    elif sampler is None and batch_sampler is None:
        sampler = (Shuffled if trains and shuffle is not False else range)(len(found))
    return Loader(found, Order(sampler, batch_sampler, drop_last and trains), collate_fn)


def opened(
    train: Loader,
    val: Loader | Mapping[str, Loader] | None,
    further: Mapping[str, Callable[[], Loader | Mapping[str, Loader]]],
    paths: Iterable[str],
    facts: Facts | None = None,
    datamodule: Any = None,
) -> Data:
    """Fingerprints the loaders, and then the files in `paths`, which may grow meanwhile."""
    if not train:
        raise UsageError("The training split has no examples.")
    others = dict(val) if isinstance(val, Mapping) else {} if val is None else {"val": val}
    val = others.pop(name := next(iter(others), "val"), None)
    content, held_out = _fingerprint(train), _fingerprint(val) if val else "none"
    parts = {"the held-out data": held_out} | opened_files.digests(paths)
    parts |= {f"the held-out data {key}": _fingerprint(each) for key, each in others.items()}
    known = {**_classes(train.dataset), **(facts or {}), **getattr(train.dataset, "facts", {})}
    data = Data(train, val or None, content, known, parts, further, datamodule)
    return replace(data, val_is_test=name.lower().startswith("test"), val_sets=others)


def _fingerprint(loader: Loader) -> str:
    """Hashes a sample of examples. A stream is checked where it is resumed instead."""
    if loader.is_stream:
        return "stream"
    keys = loader.sample_keys(_SAMPLED)
    if not loader.generators.repeats(loader.dataset, keys[:4]):
        return digest(len(loader))
    return digest([len(loader), loader.generators.read(loader.dataset, keys, range(len(keys)))])


def _classes(dataset: Any) -> Facts:
    """Reads the attribute `classes`, as in an `ImageFolder`, also through a `Subset`."""
    names = getattr(getattr(dataset, "dataset", dataset), "classes", None)
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        return {}
    return {"class_names": list(names), "num_classes": len(names)}
