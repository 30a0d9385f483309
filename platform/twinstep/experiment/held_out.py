"""Opens the splits and the evaluation sets that a config names, and has the model prepare them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from twinstep import terminal
from twinstep.config.components import Component
from twinstep.config.evaluation import EvalSet, problem_with_set_name
from twinstep.config.kinds import overrides
from twinstep.config.schema import Config
from twinstep.contracts.backend import home_of_twin
from twinstep.contracts.data import Data, Facts, Source
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.hooks import HookedModel, Once
from twinstep.contracts.model import Definition
from twinstep.contracts.seeding import built_with_seed, seeded
from twinstep.data.classes import lacks_labels, with_trained_classes
from twinstep.data.loaders.loader import Loader
from twinstep.data.mixture.order import Mixing
from twinstep.data.plain import as_dataset
from twinstep.data.preparing import prepared
from twinstep.data.sample import sample_digest
from twinstep.errors import Unsupported, UsageError, suggest
from twinstep.training.eval_sets import OpenSet, is_test, refuse_clashes

_TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


def splits_of(data: Data) -> list[str]:
    return ["train", *["val"] * bool(data.val), *data.val_sets, *data.further]


def with_split(data: Data, split: str) -> Data:
    """Returns unprepared data with another of its splits as `val`."""
    if split not in (known := splits_of(data)):
        raise UsageError(f"The dataset has no split {split}. {suggest(split, known)}")
    if split == "val":
        return replace(data, only_held_out=True)
    if split == "train" and data.stream and not data.stream.is_indexed:
        terminal.warn(
            f"The training data is {data.stream.description}, so the split train stands for "
            f"{len(data.train):,} of its examples."
        )
    own = {"train": _whole(data.train), **data.val_sets}
    found = own[split] if split in own else data.further[split]()
    (_, first), *others = (found if isinstance(found, Mapping) else {split: found}).items()
    if not first:
        raise UsageError(f"The split {split} has no examples.")
    content = sample_digest(first)
    if is_test(split) and data.val and not data.val_is_test and content == sample_digest(data.val):
        terminal.warn(
            f"The split {split} repeats the validation examples, so it is no independent test. "
            f"Make the dataset give other examples for {split}."
        )
    return replace(
        data,
        val=first,
        val_sets=dict(others),
        val_is_test=is_test(split),
        only_held_out=True,
        # A model may cache what it makes of `val` under the fingerprint.
        fingerprint=f"{stable_hash(data.fingerprint, split, content):016x}",
    )


def _whole(train: Source) -> Source:
    """Keeps the last partial batch, which a loader for training may drop."""
    if not isinstance(train, Loader):
        return train
    return replace(train, order=replace(train.order, drop_last=False))


def check_set_settings(config: Config, definition: Definition) -> None:
    """Makes the checks of `eval.sets` that need no data."""
    sets = config.eval.sets
    refuse_clashes(((n, _names_test(n, each)) for n, each in sets.items()), definition.variants)
    lists = {f"eval.sets.{name}": each.variants for name, each in sets.items()}
    for key, variants in {"eval": config.eval.variants, **lists}.items():
        for variant in variants or ():
            if variant not in definition.variants:
                hint = suggest(variant, definition.variants)
                raise UsageError(f"{key}.variants: the model has no variant {variant}. {hint}")


def check_set_data(config: Config) -> None:
    """Raises `UsageError` if the data of a set that training evaluates is clearly absent."""
    for name, each in config.eval.sets.items():
        if each.dataset and each.during_training:
            with _naming(name):
                as_dataset(each.dataset, bare=True).check()


def warn_of_test_data(config: Config, data: Data) -> None:
    """Says that `eval/` is not what its name promises, and how to get a validation split."""
    if data.val_is_test:
        is_optional = config.dataset.settings.get("test_as_val")
        way_out = " For a validation split, add dataset.test_as_val=false." if is_optional else ""
        terminal.warn(
            "The held-out data is the test split, so eval/ is measured on test data. It cannot "
            f"steer the run or choose its best step, and it should not guide a search.{way_out}"
        )


def _names_test(name: str, settings: EvalSet) -> bool:
    return is_test(name) or is_test(settings.split or "")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"The evaluation set {name}: {error}") from None


@dataclass(frozen=True)
class HeldOut:
    """Prepares held-out data for a model whose facts are settled."""

    config: Config
    model: Definition
    facts: Facts
    seed: int | None
    once: Once

    def prepared(self, data: Data) -> Data:
        unlabelled = lacks_labels(data, self.facts, self.model)
        data = with_trained_classes(data, self.facts)
        self.model.check(data.facts)
        data = replace(data, facts={**self.facts, **data.facts})
        home = home_of_twin(self.model, self.config.backend)
        with seeded(self.seed):
            found = prepared(data, lambda each: self.model.prepare_data(each, home))
        return replace(found, val_is_test=data.val_is_test, val_lacks_labels=unlabelled)

    def sets(self, raw: Data, wanted: Mapping[str, EvalSet]) -> tuple[OpenSet, ...]:
        """Opens the sets that the data brings beside `val`, and then those `wanted`."""
        own = dict.fromkeys(raw.val_sets, EvalSet())
        sets = tuple(self._open(raw, name, each) for name, each in (own | dict(wanted)).items())
        refuse_clashes(((e.name, e.data.val_is_test) for e in sets), self.model.variants)
        return sets

    def for_training(self, raw: Data) -> tuple[OpenSet, ...]:
        wanted = {
            name: each for name, each in self.config.eval.sets.items() if each.during_training
        }
        if wanted and not raw.val:
            name = next(iter(wanted))
            raise UsageError(
                f"The data has no validation split, so the run is never evaluated. Give it one, or "
                f"add eval.sets.{name}.during_training=false and use `eval RUN --split {name}`."
            )
        sets = self.sets(raw, wanted)
        for each in sets if isinstance(self.model, HookedModel) else ():
            if each.data.val_is_test and not each.with_val:
                raise UsageError(
                    f"eval.sets.{each.name} is test data, which a LightningModule's validation "
                    f"hooks must not see. Add eval.sets.{each.name}.during_training=false, and use "
                    f"`eval RUN --split {each.name}`."
                )
        return sets

    def _open(self, raw: Data, name: str, settings: EvalSet) -> OpenSet:
        with _naming(name):
            if problem := problem_with_set_name(name):
                raise UsageError(f"{name} {problem} Rename the loader.")
            if name in raw.val_sets and (settings.dataset or settings.split not in (None, name)):
                raise UsageError("The dataset has validation data of that name. Rename the set.")
            whole = self._other(settings.dataset, raw) if settings.dataset else raw
            split = settings.split or (_default_split(whole, name) if settings.dataset else name)
            if self._is_whole(settings, whole, name):
                split = "all"
            data = with_split(whole, split)
            if data.val_sets and split != "val":
                raise UsageError(f"{split} has several loaders. Use `eval RUN --split {split}`.")
            on_test = data.val_is_test or is_test(name)
            data = self.prepared(replace(data, val_is_test=on_test, val_sets={}))
            if not data.val:
                raise UsageError("It has no examples that the model can use.")
        # A mixture's `val` holds its sources' examples already, so theirs are passes of their own.
        with_val = name in raw.val_sets and not isinstance(raw.stream, Mixing)
        return OpenSet(name, data, settings, with_val)

    def _is_whole(self, settings: EvalSet, data: Data, name: str) -> bool:
        """Says whether a set is other files than the run's, with no held-out split of their own."""
        if not settings.dataset or settings.split or name in splits_of(data):
            return False
        roots = (each.settings.get("root") for each in (settings.dataset, self.config.dataset))
        return "all" in data.further and len({str(root) for root in roots}) > 1

    def _other(self, component: Component, raw: Data) -> Data:
        data = built_with_seed(self.seed, as_dataset(component, self.seed, self.once, True).open)
        if type(data.datamodule) is not type(raw.datamodule):
            for hook in (each for each in _TRANSFER_HOOKS if overrides(data.datamodule, each)):
                raise Unsupported(f"{hook} in a second datamodule", "Move it to the module.")
        return data


def _default_split(data: Data, name: str) -> str:
    """Takes the split of the set's name, or the only one, or else `val`."""
    known = splits_of(data)
    return name if name in known else "train" if known == ["train"] else "val"
