"""Supplies stand-ins for what `plan` does not find here: paths, data and other runs' exports."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from hydra.types import RunMode
from omegaconf import OmegaConf

from twinstep.config.components import locate
from twinstep.config.composer import Composer
from twinstep.config.fields import REQUIRED, fields_of, marks_of
from twinstep.config.overrides import literal
from twinstep.config.schema import Config
from twinstep.config.serialization import flatten, to_dict
from twinstep.contracts.backend import make_cost_model
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.cost_model import Columns, Cost, CostModel
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.draws import Draws
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.contracts.model import is_overridden
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.settings import Mark
from twinstep.contracts.trees import rebuilt
from twinstep.data.batches import Share, as_columns, steps_per_epoch
from twinstep.data.loaders.loader import Loader
from twinstep.data.sample import sample_batch
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.model.examples import KnowsColumns, with_columns
from twinstep.training.param_groups import plan_optimization, with_own_optimizer

_NOT_GIVEN = "/path/not/given"


class Unknown(Exception):
    """Signals that a figure depends on something that is absent. The message says on what."""


class LenientComposer(Composer):
    """Composes a published preset although the paths that it asks for are not given."""

    def config(self, overrides: Sequence[str], base: dict[str, Any] | None = None) -> Config:
        composed = self.load_configuration(self.config_name, list(overrides), RunMode.RUN)
        raw: Any = OmegaConf.to_container(composed, resolve=False)
        blanks = [k for k, v in flatten(raw).items() if v == "???" and not k.startswith("hydra.")]
        for group in ("model", "dataset"):
            if "${" not in (target := raw.get(group, {}).get("_target_", "${")):
                blanks += [
                    f"{group}.{key}"
                    for key, field in fields_of(locate(target)).items()
                    if field.default is REQUIRED
                    and Mark.LOCATION in marks_of(field.hint)
                    and key not in raw[group]
                ]
        try:
            return super().config([*overrides, *(literal(k, _NOT_GIVEN) for k in blanks)], base)
        except UsageError as error:
            if _NOT_GIVEN not in str(error):
                raise
        return super().config(overrides, base)  # A non-path is missing, and this names it.


def blank_keys(config: Config) -> list[str]:
    return [key for key, value in flatten(to_dict(config)).items() if _NOT_GIVEN in str(value)]


class Assumed(Experiment):
    """Builds an experiment with no weights, and with declared data if the real data is absent."""

    def __init__(
        self, config: Config, declared_only: bool, kept_lengths: Mapping[str, int]
    ) -> None:
        super().__init__(config, kept_lengths=kept_lengths)
        self.absence = "--declared was given." if declared_only else self._try_to_open()
        """Says why the declared data is used. It is None if the real data is here."""
        if self.absence and not config.schedule.batch_size:
            raise UsageError(
                f"The batch size is the data loader's, and the data is not opened: {self.absence} "
                "Add schedule.batch_size=…"
            )
        if not self.absence and not config.schedule.batch_size:
            _ = self.steps_per_epoch  # It refuses a batch size that is given beside a sampler's.
            self.config = self.sized_config

    def _try_to_open(self) -> str | None:
        if blanks := [key for key in blank_keys(self.config) if key.startswith("dataset.")]:
            return f"{blanks[0]} is not set."
        dataset = self.dataset
        try:
            dataset.check()
            self.data = self.raw_data  # It is not prepared, since that may take hours.
        except (UsageError, OSError) as error:
            return str(error)
        return None

    @property
    def examples(self) -> int | None:
        if self.absence:
            return self.config.declared.examples
        is_counted = not self.data.stream or self.data.stream.is_indexed
        return len(self.data.train) * is_counted or None

    @cached_property
    def steps_per_epoch(self) -> int | None:
        if not self.absence:
            return super().steps_per_epoch
        if not self.examples:
            raise Unknown("An epoch's length needs the data, or declared.examples.")
        source: Any = range(self.examples)
        return steps_per_epoch(source, self.config.schedule.batch_size)

    def guess_timeline(self) -> None:
        """Replaces a timeline that cannot be known by one with its phases and made-up epochs."""
        in_epochs = self.config.schedule.steps.unit == "epochs"
        self.timeline = self._lay_out(lambda: 10**9 if in_epochs else 1)

    @cached_property
    def outline(self) -> tuple[Facts, Batch | None]:
        """Returns the facts that the twin is built from, and a typical batch if one is known."""
        config, model = self.config, self.model
        facts = _Declared(config.declared.facts) if self.absence else self.data.facts
        if isinstance(model, KnowsColumns) and not self.absence:
            facts = with_columns(self.data).facts
        model.check(facts)
        draws = Draws(config.seed, "train", 0, np.arange(1))
        if outlined := model.outline(facts, draws):
            return outlined
        if self.absence or is_overridden(model, "prepare_data") or isinstance(model, HookedModel):
            return facts, None
        if isinstance(self.data.train, Loader):
            example = rebuilt(sample_batch(self.data.train))
            return facts, as_columns(model.prepare(example, draws, "train"), 1)
        share = Share(config.schedule.batch_size, ranks=config.backend.total_devices)
        return facts, replace(self.train_batches(), share=share)[0]

    @cached_property
    def facts(self) -> Facts:
        return self.outline[0]

    @property
    def situation(self) -> Situation:
        return self._situation(steps=self.timeline.steps) if self.absence else super().situation

    @cached_property
    def cost_model(self) -> CostModel:
        """Returns the twin without values, which takes the trainer's place."""
        return make_cost_model(self.config.backend, self.situated_model, self.facts)

    @property
    def module_spec(self) -> ModuleSpec:
        return self.cost_model.module_spec

    @cached_property
    def optimization(self) -> OptimizationPlan:
        planned = plan_optimization(self.config, self.for_data, self.timeline, self.module_spec)
        optimized = self.cost_model.optimized() if self.config.optimizer.name == OWN else None
        return with_own_optimizer(self.config, planned, optimized)

    @cached_property
    def columns(self) -> Columns:
        """Returns the shapes and types of a micro-batch."""
        if isinstance(self.model, HookedModel):
            raise Unknown("FLOPs and activations are not counted for a LightningModule.")
        if (batch := self.outline[1]) is None:
            data = "the data" if self.absence else "prepared data"
            raise Unknown(f"FLOPs and activations need {data}, or the model's `outline`.")
        rows = self.config.schedule.batch_size // self.config.backend.microbatches
        arrays = {name: np.asarray(column) for name, column in batch.items()}
        arrays = {n: np.zeros((1, 0)) if a.dtype.kind == "U" else a for n, a in arrays.items()}
        return {
            name: ((rows, *a.shape[1:]), np.dtype("float32") if a.dtype == float else a.dtype)
            for name, a in (arrays | {"weight": np.ones(1)}).items()
        }

    @cached_property
    def costs(self) -> dict[str, Cost]:
        """Returns the cost of a micro-batch in each phase."""
        cost_model, optimization = self.cost_model, self.optimization
        columns, knobs = self.columns, self.timeline.at(0).knobs
        try:
            costs = {
                stage: cost_model.trace_cost(optimization, stage, columns, knobs)
                for stage in set(optimization.stages.values())
            }
        except UsageError:
            raise
        except Exception as error:  # such as a branch on a tensor's value
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise Unknown(f"The step cannot be traced without values ({cause}).") from None
        return {name: costs[stage] for name, stage in optimization.stages.items()}

    def with_backend(self, settings: BackendConfig) -> "Assumed":
        """Returns the experiment in another layout, with its data and schedule as they are."""
        if settings == self.config.backend:
            return self
        other = copy.copy(self)
        other.config = replace(self.config, backend=settings)
        for stage in ("cost_model", "columns", "costs"):
            vars(other).pop(stage, None)
        return other


class _Declared(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise Unknown(f"The model's size needs the data, or declared.facts.{key}.")
