"""Loads weights without an optimizer, for `eval`, `predict`, `load_flax` and `load_torch`."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.config.validation import from_dict
from twinstep.contracts.backend import Backend, backend_module
from twinstep.contracts.data import Data, Facts
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.optimizer_config import MAIN
from twinstep.contracts.ranks import World
from twinstep.contracts.step import Phase, StepPlan
from twinstep.contracts.tensors import Tensors, with_prefix
from twinstep.data.images.splits import UNLABELLED
from twinstep.errors import UsageError, listing, suggest
from twinstep.experiment.held_out import splits_of, with_split
from twinstep.experiment.stages import Experiment
from twinstep.inference.request import Member, NoData
from twinstep.model.names import select
from twinstep.runs.weights import open_weights
from twinstep.training.eval_sets import OpenSet
from twinstep.training.evaluation import Evaluation, on_set
from twinstep.training.predictor import LoadedModel

_ROWS_PER_DEVICE = 32


class Trained(Experiment):
    """Builds an experiment around trained weights.

    Its facts come from the weights' card, so the dataset is opened only to evaluate.
    """

    def __init__(
        self, member: Member, world: World | None = None, backend: Backend | None = None
    ) -> None:
        config = from_dict(Config, member.config)
        size = config.eval.batch_size or _ROWS_PER_DEVICE * config.backend.total_devices
        if config.schedule.batch_size:  # Otherwise a loader may have its own.
            config = replace(config, eval=replace(config.eval, batch_size=size))
        super().__init__(config, world, backend)
        self.split, self._predicts = member.split, member.predicts
        self.name, self.weights = member.name, open_weights(member.location, checked=True)
        if member.best:
            self.weights = replace(self.weights, card=self.weights.card | {"best": member.best})
        self.member = member

    @property
    def build_seed(self) -> int:
        return int(self.weights.card.get("seed", self.config.seed))

    @property
    def data_seed(self) -> int | None:
        card = self.weights.card  # Converted weights come from no run, and have no seed.
        return card.get("data_seed") if "seed" in card else self.config.seed

    @cached_property
    def facts(self) -> Facts:
        return dict(self.weights.card["facts"])

    @cached_property
    def set_name(self) -> str:
        """Returns the name of the evaluation set that was asked for. It is empty for a split."""
        names = *self.config.eval.sets, *self.raw_data.val_sets
        return self.split if self.split in names else ""

    @cached_property
    def _unprepared(self) -> Data:
        raw = self.raw_data
        if not self.set_name and self.split == "val" and self._never_trained_on(raw):
            terminal.say("The model was trained on other pictures, so all of these are evaluated.")
            return with_split(raw, "all")
        if self.set_name or (self.split == "val" and raw.val):
            return replace(raw, only_held_out=True)
        if self.split == "val":
            others = listing([*raw.further, *self.config.eval.sets])
            way_out = f" Choose with --split from: {others}." if others else ""
            raise UsageError(f"The dataset has no held-out examples to evaluate.{way_out}")
        if self.split not in splits_of(raw):
            hint = suggest(self.split, [*splits_of(raw), *self.config.eval.sets])
            raise UsageError(f"The dataset has no split {self.split}. {hint}")
        return with_split(raw, self.split)

    def _never_trained_on(self, raw: Data) -> bool:
        """Says whether the data is an unsplit folder without the labels that training had."""
        here, known = (tuple(each.get("class_names") or ()) for each in (raw.facts, self.facts))
        return "all" in raw.further and here == UNLABELLED and known not in ((), UNLABELLED)

    @cached_property
    def data(self) -> Data:
        return self.held_out.prepared(self._unprepared)

    @cached_property
    def eval_sets(self) -> tuple[OpenSet, ...]:
        """Returns the set that was asked for, or for `val` those that training evaluated."""
        wanted = {
            name: each
            for name, each in self.config.eval.sets.items()
            if name == self.split or (self.split == "val" and each.during_training)
        }
        return self.held_out.sets(self._unprepared, wanted)

    @cached_property
    def chosen(self) -> OpenSet:
        """Returns the split or the set that was asked for."""
        named = (each for each in self.eval_sets if each.name == self.set_name)
        return next(named, OpenSet("", self.data))

    def chosen_evaluation(self) -> Evaluation:
        return on_set(self.evaluation(self.last_step), self.chosen)

    def _stage(self) -> str:
        if self._predicts:
            return "predict"
        if isinstance(self.dataset, NoData) or self.split in ("val", "train"):
            return "validate"
        chosen = self.chosen
        validates = chosen.with_val or (self.set_name and not chosen.data.val_is_test)
        return "validate" if validates else "test"

    @property
    def situation(self) -> Situation:
        assert isinstance(self.model, HookedModel)
        stage = self._stage()
        has_data = not isinstance(self.dataset, NoData)
        step = {"validate": "validation_step", "test": "test_step"}.get(stage)
        if has_data and step and not self.model.has(step):
            raise UsageError(f"{self.config.model.target} has no {step}.")
        card = self.weights.card.get("hooks")
        return self._situation(
            stage=stage if has_data or self._predicts else "fit",
            datamodule=self.data.datamodule if has_data else None,
            card=card,
            **{key: card[key] for key in ("steps", "steps_per_epoch") if card},
        )

    @cached_property
    def optimization(self) -> OptimizationPlan:
        fixed = select(self.module_spec.shapes, self.for_data.fixed, "fixed")
        return OptimizationPlan({}, {}, fixed, {}, self.config.optimizer.ema)

    @cached_property
    def last_step(self) -> StepPlan:
        """Returns the knobs and the active updates of the step at which the weights were saved."""
        card = self.weights.card
        phase = Phase("inference", 0, 0, (), tuple(card.get("active", [MAIN])))
        return StepPlan(0, phase, {"lr": 0.0, **self.model.knobs, **card.get("knobs", {})})

    def load_for_evaluation(self, kind: str = "auto") -> Self:
        """Puts the `raw` or the `ema` weights on the devices. `auto` takes the best, or both."""
        raw, ema = self.weights.raw, self.weights.ema
        self.kind = (self.weights.best_kind or kind) if kind == "auto" else kind
        if self.kind != "auto":
            raw, ema = self.weights.choose(self.kind, "--weights")[0], None
        # The decay is never applied. It only tells the trainer to hold an average.
        optimizer = replace(self.config.optimizer, ema=0.0 if ema else None)
        self.config = replace(self.config, optimizer=optimizer)
        self._check_fit(raw)
        self.load(with_prefix("model", raw) | with_prefix("ema", ema or {}))
        return self

    def load_for_prediction(self, kind: str) -> LoadedModel:
        """Puts the `auto`, `raw` or `ema` weights on the devices, without what only losses need."""
        tensors, described = self.weights.choose(kind, "--weights")
        terminal.say(f"Using {described}")
        self.config = replace(self.config, optimizer=replace(self.config.optimizer, ema=None))
        whole, self.model = self.model, self.model.for_prediction()
        if self.model is not whole:
            shapes = self.module_spec.stored_shapes(self.optimization.fixed)
            tensors = {name: each for name, each in tensors.items() if name in shapes}
        self._check_fit(tensors)
        self.load(with_prefix("model", tensors))
        parts = self.model, self.facts, self.trainer, self.last_step, self.world
        return LoadedModel(self.name, self.config, *parts, self.backend.accelerator)

    def module(self, kind: str) -> Any:
        """Builds an ordinary module of the config's framework, outside any trainer."""
        if self.config.backend.name not in (available := self.model.backends()):
            raise UsageError(
                f"{self.config.model.target} is written only for backend={available[0]}."
            )
        modules = backend_module(self.config.backend.name, "modules")
        weights, _ = self.weights.choose(kind, "weights")
        return modules.restored(self.situated_model, self.facts, weights, self.build_seed)

    def _check_fit(self, weights: Tensors) -> None:
        self.module_spec.check_fit(weights, f"The weights of {self.name}", self.optimization.fixed)
