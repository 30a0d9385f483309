"""Defines `Experiment`, from which every command gets its data, model, timeline and trainer."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from twinstep.config.components import locate
from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend, TrainerSpec, home_of_twin
from twinstep.contracts.data import Data, Dataset, Facts
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.ranks import World
from twinstep.contracts.seeding import built_with_seed, seeded
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import OrderedBatches, Share, TrainBatches
from twinstep.data.classes import lacks_labels
from twinstep.data.facts import storable
from twinstep.data.feeds import batches_in_epoch
from twinstep.data.mixture.dataset import Mixture
from twinstep.data.plain import as_dataset
from twinstep.data.preparing import prepared
from twinstep.data.released import format_1_rules
from twinstep.data.shuffling import Format1Seed, Format2Seed
from twinstep.data.streamed import StreamedBatches
from twinstep.errors import UsageError
from twinstep.experiment import checks
from twinstep.experiment.devices import connect_devices
from twinstep.experiment.held_out import HeldOut, check_set_data
from twinstep.host import opened_files
from twinstep.host.formats import FORMAT_VERSION
from twinstep.model.plain import as_definition
from twinstep.schedule.timeline import Timeline
from twinstep.training.eval_sets import OpenSet
from twinstep.training.evaluation import Evaluation
from twinstep.training.initial_state import fixed_state, fresh_state
from twinstep.training.param_groups import plan_optimization, with_own_optimizer


class Experiment:
    """Builds the things that a config describes, each when it is first asked for.

    The stages are `data`, `model`, `timeline` and `trainer`, and only the last imports a
    framework. A command that needs another kind of stage overrides it in a subclass.
    """

    def __init__(
        self,
        config: Config,
        world: World | None = None,
        backend: Backend | None = None,
        kept_lengths: Mapping[str, int] | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        """Takes a rank's place and connection, and what an earlier attempt has fixed."""
        self.config, self.world = config, world or World()
        self._connected, self._kept_lengths = backend, kept_lengths
        self._format = format_version
        self.folder: Path | None = None
        """Holds the run's folder, while the experiment trains."""

    @property
    def build_seed(self) -> int:
        """Returns the seed of the global generators while the user's classes are built."""
        return self.config.seed

    @property
    def data_seed(self) -> int | None:
        """Returns their seed while the data is opened. A run in format 1 keeps its own seeding."""
        return None if self._format == 1 else self.build_seed

    @cached_property
    def dataset(self) -> Dataset:
        """Returns the dataset's settings, without opening anything."""
        return as_dataset(self.config.dataset, self.data_seed, self._once)

    def _once(self, work: Callable[[], object], per_node: bool) -> None:
        if not (self.world.local_rank if per_node else self.world.rank):
            work()
        self.gather(None)

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's JSON value. A rank that is alone needs no backend for that."""
        return self.backend.gather(value) if self.world.size > 1 else [value]

    @cached_property
    def raw_data(self) -> Data:
        """Returns the data as the dataset opens it."""
        with format_1_rules(self.data_seed is None):
            data = built_with_seed(self.data_seed, self.dataset.open)
        parts = {**opened_files.digests(opened_files.read_on_import), **data.parts}
        return replace(data, facts=storable(data.facts), parts=parts)

    @cached_property
    def data(self) -> Data:
        """Returns the data, once the model has checked and prepared it."""
        checks.check_order(self.config.dataset, self.raw_data)
        self.model.check(self.raw_data.facts)
        home = home_of_twin(self.model, self.config.backend)
        with seeded(self.data_seed):
            data = prepared(self.raw_data, lambda each: self.model.prepare_data(each, home))
        if not data.train:
            raise UsageError(
                "The dataset has no training examples that the model can use. Any warnings above "
                "say what was skipped, and why."
            )
        return replace(
            data,
            facts=storable(data.facts),
            val_is_test=self.raw_data.val_is_test,
            val_lacks_labels=lacks_labels(self.raw_data, self.raw_data.facts, self.model),
        )

    @cached_property
    def held_out(self) -> HeldOut:
        """Returns what prepares any other data for the model."""
        return HeldOut(self.config, self.model, self.facts, self.data_seed, self._once)

    @cached_property
    def eval_sets(self) -> tuple[OpenSet, ...]:
        """Returns the sets that are evaluated along with the validation split."""
        return self.held_out.for_training(self.raw_data)

    @cached_property
    def facts(self) -> Facts:
        """Returns what the twin is told about the data."""
        return self.data.facts

    @cached_property
    def batch_size(self) -> int:
        """Returns the global batch size. Only one that is left to a loader opens the data."""
        return self.config.schedule.batch_size or self._batch_size_of(self.data)

    def _batch_size_of(self, data: Data) -> int:
        return checks.loaders_batch_size(self.config, data.train)

    @property
    def sized_config(self) -> Config:
        """Returns the config with the batch size filled in."""
        schedule = replace(self.config.schedule, batch_size=self.batch_size)
        return replace(self.config, schedule=schedule)

    @cached_property
    def steps_per_epoch(self) -> int | None:
        """Returns the steps in a pass over the training data, or None if a stream does not say."""
        return batches_in_epoch(self.data, self._batch_size_of(self.data))

    @cached_property
    def model(self) -> Definition:
        """Returns the model's definition. A plain module is wrapped in one."""
        with seeded(self.build_seed):
            return as_definition(self.config.model)

    @cached_property
    def timeline(self) -> Timeline:
        """Returns the schedule, laid out on steps. Only a length in epochs opens the data."""
        return self._lay_out(lambda: self.steps_per_epoch)

    def _lay_out(self, steps_per_epoch: Callable[[], int | None]) -> Timeline:
        def epoch() -> int:
            if not (steps := steps_per_epoch()):
                raise UsageError(
                    "A length is given in epochs, but the training data does not say how long it "
                    "is, as streamed shards and mixtures never do. Give the length in steps, or an "
                    "iterable dataset a __len__."
                )
            return steps

        schedule, optimizer = self.config.schedule, self.config.optimizer
        return Timeline(schedule, optimizer, self.model.knobs, epoch, self._kept_lengths)

    @cached_property
    def situated_model(self) -> Definition:
        """Returns the definition that builds the twin. One with hooks is told about the run."""
        model = self.model
        return model.situated(self.situation) if isinstance(model, HookedModel) else self.for_data

    @cached_property
    def for_data(self) -> Definition:
        """Returns the definition that gives the twin's weights, and says which are trained."""
        return self.model.for_data(self.facts)

    @property
    def situation(self) -> Situation:
        lengths = {"steps": self.timeline.steps, "steps_per_epoch": self.steps_per_epoch}
        own = getattr(self.data.train, "batch_size", None) or self.batch_size
        lengths["loader_batches"] = max(1, self.batch_size // own)
        data = self.data
        return self._situation(**lengths, ends_epochs=not data.stream, datamodule=data.datamodule)

    def _situation(self, **known: Any) -> Situation:
        config, world = self.config, self.world
        return Situation(
            backend=config.backend,
            seed=config.seed,
            log_every=config.log.every,
            clip=config.optimizer.clip,
            own_optimizer=config.optimizer.name == OWN,
            folder=self.folder,
            once=self._once,
            rank=world.rank,
            local_rank=world.local_rank,
            **known,
        )

    @cached_property
    def backend(self) -> Backend:
        """Connects to the devices. A process can choose them only once for each framework."""
        return self._connected or connect_devices(self.config.backend, self.world)

    @cached_property
    def trainer(self) -> Trainer:
        """Returns the twin on the devices. It has no state until `load` is called."""
        return self.backend.trainer(self.trainer_spec)

    @property
    def trainer_spec(self) -> TrainerSpec:
        config = self.config
        return TrainerSpec(
            definition=self.situated_model,
            facts=self.facts,
            backend=config.backend,
            seed=config.seed,
            build_seed=self.build_seed,
            batch_size=self.batch_size,
            check_gradients=config.run.check_gradients,
            finds_nans=config.debug == "nan",
        )

    @property
    def module_spec(self) -> ModuleSpec:
        """Returns the names and shapes of the twin's tensors."""
        return self.trainer.module_spec

    @cached_property
    def optimization(self) -> OptimizationPlan:
        """Says which update trains which parameter, how, and in which phase."""
        return plan_optimization(self.config, self.for_data, self.timeline, self.module_spec)

    def initial_state(self) -> Tensors:
        """Returns the state at step 0: drawn values, pretrained ones, and those of `init_from`."""
        model = self.for_data
        return fresh_state(self.config, model, self.facts, self.module_spec, self.optimization)

    def fixed_state(self) -> Tensors:
        """Returns the weights of the model's fixed networks, which no checkpoint holds."""
        return fixed_state(self.for_data, self.module_spec, self.optimization)

    def load(self, state: Tensors) -> None:
        """Puts a state on the trainer's devices, along with the model's fixed networks."""
        self.trainer.load(self.optimization, state | self.fixed_state())
        # A model's own optimizer exists only now, and may leave some parameters out.
        optimized = self.trainer.optimized()
        self.optimization = with_own_optimizer(self.config, self.optimization, optimized)

    def train_batches(self) -> TrainBatches:
        """Returns this rank's share of every training batch, indexed by step."""
        config = self.config
        prepare = functools.partial(self.model.prepare, mode="train")
        seed = Format1Seed(config.seed) if self._format == 1 else Format2Seed(config.seed)
        parts = self.data.train, prepare, self.share, seed, self.timeline.steps
        if not (stream := self.data.stream):
            return (OrderedBatches if config.dataset.keeps_order else TrainBatches)(*parts)
        return StreamedBatches(*parts, stream, lambda step: self.timeline.at(step).phase.name)

    @property
    def share(self) -> Share:
        world = self.world
        return Share(self.batch_size, world.rank, world.size, self.config.backend.microbatches)

    def evaluation(
        self, plan: StepPlan, should_stop: Callable[[], bool] = lambda: False
    ) -> Evaluation:
        """Returns an evaluation of the trainer's present weights, with the knobs of `plan`."""
        parts = self.sized_config, self.model, self.data, self.trainer, self.world
        return Evaluation(
            *parts, plan, should_stop, self.gather, self.eval_sets, self.backend.accelerator
        )

    def check(self, inputs_here: bool = True) -> None:
        """Raises `UsageError` for what is wrong before any framework or cache is touched.

        Without `inputs_here`, the data may be absent, and only the settings are checked.
        """
        checks.check_settings(self.config, self.model)
        if locate(self.config.dataset.target) is Mixture:
            self.config.dataset.build().check_phases(self.config.schedule.phases)
        if inputs_here:
            self.model.check_pretrained()
            self.dataset.check()
            check_set_data(self.config)
            timeline = self._lay_out(
                lambda: batches_in_epoch(self.raw_data, self._batch_size_of(self.raw_data))
            )
            checks.intervals(self.config, timeline)
