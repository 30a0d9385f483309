"""Declares the keys of `dataset=mixture`, and opens its sources."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from twinstep import terminal
from twinstep.config.components import locate
from twinstep.config.dataset import DatasetConfig
from twinstep.config.evaluation import problem_with_set_name
from twinstep.contracts.data import Data, Dataset, Source
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.settings import Amount, SettingError
from twinstep.data.facts import storable
from twinstep.data.mixture.order import Mixing
from twinstep.data.mixture.source import Mixed, naming, shared_facts
from twinstep.data.mixture.users_data import check_order, labelling, warn_of_lost_settings
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError, suggest


@dataclass(frozen=True, kw_only=True)
class Mixture(Dataset):
    """Fills each batch from several datasets, in proportion to their weights."""

    sources: dict[str, DatasetConfig] = field(default_factory=dict)
    """Names the datasets, each as a `_target_` with its own keys."""
    weights: dict[str, Amount] = field(default_factory=dict)
    """Gives each source's share of the examples, relative to the others. By default it is 1."""
    phases: dict[str, dict[str, Amount]] = field(default_factory=dict)
    """Replaces some of the weights for the length of a phase of the schedule, by its name."""

    def __post_init__(self) -> None:
        if not self.sources:
            raise SettingError(
                "sources is empty. Add each as in +dataset@dataset.sources.books=text "
                "dataset.sources.books.root=…"
            )
        for name, source in self.sources.items():
            is_split = name == "train" or name.lower().startswith("test")
            if problem := "has the name of a split." if is_split else problem_with_set_name(name):
                raise SettingError(f"sources.{name} {problem} Rename the source.")
            if source.workers:
                raise SettingError(f"sources.{name}.workers has no effect. Use dataset.workers.")
            if source.keeps_order:
                raise SettingError(f"sources.{name}.shuffle has no effect: a mixture is shuffled.")
            if locate(source.target) is Mixture:
                raise SettingError(f"sources.{name} is a mixture. List its sources here instead.")
        tables = {"weights": self.weights} | {f"phases.{n}": e for n, e in self.phases.items()}
        for key, table in tables.items():
            for name in (each for each in table if each not in self.sources):
                raise SettingError(f"{key}.{name} is not a source. {suggest(name, self.sources)}")
            if not any(self._weights(table).values()):
                raise SettingError(f"{key} leaves every source at 0. Give one of them a weight.")

    def _weights(self, changes: Mapping[str, float]) -> dict[str, float]:
        return dict.fromkeys(self.sources, 1.0) | self.weights | dict(changes)

    def check_phases(self, known: Collection[str]) -> None:
        for name in (each for each in self.phases if each not in known):
            raise UsageError(
                f"dataset.phases.{name} is not among schedule.phases. {suggest(name, known)}"
            )

    def check(self) -> None:
        for name, source in self.sources.items():
            with naming(name):
                as_dataset(source).check()

    def open(self) -> Data:
        opened = {name: self._open(name) for name in self.sources}
        facts = shared_facts({name: storable(each.facts) for name, each in opened.items()})
        shared_facts({name: labelling(each) for name, each in opened.items()})
        train = Mixed({name: each.train for name, each in opened.items()})
        val = {name: each.val for name, each in opened.items() if each.val}
        sets, parts = dict(val), {}
        for name, each in opened.items():
            sets |= {f"{name}_{key}": source for key, source in each.val_sets.items()}
            parts[f"the source {name}"] = f"{len(each.train)} {each.fingerprint}"
            parts |= {f"{key} of the source {name}": part for key, part in each.parts.items()}
        content = (f"{name} {each.fingerprint}" for name, each in opened.items())
        further = dict.fromkeys(split for each in opened.values() for split in each.further)
        return Data(
            train=train,
            val=Mixed(val) if val else None,
            fingerprint=f"{stable_hash(*content):016x}",
            facts=facts,
            parts=parts,
            further={split: functools.partial(_further, opened, split) for split in further},
            val_sets=sets,
            stream=Mixing(
                mixed=train,
                streams={name: each.stream for name, each in opened.items() if each.stream},
                weights=self._weights({}),
                phases={phase: self._weights(each) for phase, each in self.phases.items()},
            ),
        )

    def _open(self, name: str) -> Data:
        terminal.say(f"Opening the source {name}")
        with naming(name):
            data = (dataset := as_dataset(self.sources[name])).open()
            check_order(data)
            if not len(data.train):
                raise UsageError("It has no training examples.")
            if data.val_is_test:
                is_optional = getattr(dataset, "test_as_val", False)
                way_out = ", with dataset.test_as_val=false" if is_optional else ""
                raise UsageError(
                    "Its held-out data is the test split, which would become part of eval/. Give "
                    f"it a validation split{way_out}."
                )
        warn_of_lost_settings(name, data.train)
        return data


def _further(opened: Mapping[str, Data], split: str) -> dict[str, Source]:
    """Opens a split of all the sources that have it: first as a whole, and then by source."""
    found: dict[str, Source] = {}
    for name in (name for name, each in opened.items() if split in each.further):
        with naming(name):
            own = opened[name].further[split]()
        (_, first), *others = (own if isinstance(own, Mapping) else {name: own}).items()
        found |= {name: first, **{f"{name}_{key}": each for key, each in others}}
    found = {name: each for name, each in found.items() if each}
    return {"": Mixed(found), **found}
