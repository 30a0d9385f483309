"""What stands in for whatever a planned run lacks here: paths, data and other runs' exports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hydra.types import RunMode
from omegaconf import OmegaConf

from twinstep.config.composer import Composer
from twinstep.config.overrides import literal
from twinstep.config.reading import REQUIRED, marks, slots
from twinstep.config.schema import Config
from twinstep.config.types import Mark, locate
from twinstep.config.writing import flatten, plain
from twinstep.data.batches import Share, TrainBatches, steps_per_epoch
from twinstep.data.dataset import Batch, Data, Facts
from twinstep.data.draws import Draws
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError
from twinstep.model.definition import Definition

_NOT_GIVEN = "/path/not/given"


class Unknown(Exception):
    """Only something absent could tell. The message says what."""


class Lenient(Composer):
    """Composes a published preset although the paths that it asks for are not given."""

    def config(self, overrides: Sequence[str], base: dict[str, Any] | None = None) -> Config:
        composed = self.load_configuration(self.config_name, list(overrides), RunMode.RUN)
        raw: Any = OmegaConf.to_container(composed, resolve=False)
        blanks = [k for k, v in flatten(raw).items() if v == "???" and not k.startswith("hydra.")]
        for group in ("model", "dataset"):
            if "${" not in (target := raw.get(group, {}).get("_target_", "${")):
                blanks += [
                    f"{group}.{key}"
                    for key, slot in slots(locate(target)).items()
                    if slot.default is REQUIRED
                    and Mark.LOCATION in marks(slot.hint)
                    and key not in raw[group]
                ]
        try:
            return super().config([*overrides, *(literal(k, _NOT_GIVEN) for k in blanks)], base)
        except UsageError as error:
            if _NOT_GIVEN not in str(error):
                raise
        return super().config(overrides, base)  # what is missing is no path, and this names it


def blank_keys(config: Config) -> list[str]:
    return [key for key, value in flatten(plain(config)).items() if _NOT_GIVEN in str(value)]


@dataclass(frozen=True)
class Supply:
    """The data if it is here, and else what the experiment declares of it."""

    config: Config
    data: Data | None
    absence: str | None = None

    @classmethod
    def of(cls, config: Config, declared_only: bool) -> "Supply":
        if declared_only:
            return cls(config, None, "--declared was given.")
        if blanks := [key for key in blank_keys(config) if key.startswith("dataset.")]:
            return cls(config, None, f"{blanks[0]} is not set.")
        dataset = as_dataset(config.dataset)
        try:
            dataset.check()
            return cls(config, dataset.open())
        except (UsageError, OSError) as error:
            return cls(config, None, str(error))

    @property
    def examples(self) -> int | None:
        return len(self.data.train) if self.data else self.config.declared.examples

    @property
    def facts(self) -> Facts:
        return self.data.facts if self.data else _Declared(self.config.declared.facts)

    def steps_per_epoch(self) -> int:
        if not self.examples:
            raise Unknown("An epoch's length needs the data, or declared.examples.")
        source: Any = self.data.train if self.data else range(self.examples)
        return steps_per_epoch(source, self.config.schedule.batch_size)

    def outline(self, definition: Definition) -> tuple[Facts, Batch | None]:
        """The facts that the twin is built from, and a batch like those it gets, if known."""
        definition.check(self.facts)
        draws = Draws(self.config.seed, "train", 0, np.arange(1))
        if outlined := definition.outline(self.facts, draws):
            return outlined
        if not self.data or type(definition).prepare_data is not Definition.prepare_data:
            return self.facts, None

        def prepare(batch: Batch, draws: Draws) -> Batch:
            return definition.prepare(batch, draws, "train")

        share = Share(self.config.schedule.batch_size, ranks=self.config.backend.total_devices)
        return self.facts, TrainBatches(self.data.train, prepare, share, self.config.seed, 1)[0]


class _Declared(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise Unknown(f"The model's size needs the data, or declared.facts.{key}.")
