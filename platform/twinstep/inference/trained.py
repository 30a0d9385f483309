"""Loads weights without an optimizer, for `eval`, `predict`, `load_flax` and `load_torch`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.config.validation import from_dict
from twinstep.contracts.backend import Backend, backend_module
from twinstep.contracts.data import Batch, Data, Facts, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.optimizer_config import MAIN
from twinstep.contracts.ranks import World
from twinstep.contracts.step import Phase, StepPlan
from twinstep.contracts.tensors import Tensors, with_prefix
from twinstep.errors import UsageError, listing, suggest
from twinstep.experiment.stages import Experiment
from twinstep.inference.request import Member, NoData
from twinstep.model.names import select
from twinstep.runs.weights import open_weights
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
    def data(self) -> Data:
        data = _with_trained_classes(self._with_split(self.raw_data), self.facts)
        self.model.check(data.facts)
        data = replace(data, facts={**self.facts, **data.facts})
        return self.model.prepare_data(data, self.config.backend.name)

    def _with_split(self, data: Data) -> Data:
        if self.split == "val":
            return data
        if self.split not in data.further:
            hint = suggest(self.split, ["val", *data.further])
            raise UsageError(f"The dataset has no split {self.split}. {hint}")
        return replace(data, val=data.further[self.split]())

    @property
    def situation(self) -> Situation:
        assert isinstance(self.model, HookedModel)
        stage = "predict" if self._predicts else "validate" if self.split == "val" else "test"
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
        fixed = select(self.module_spec.shapes, self.model.fixed, "fixed")
        return OptimizationPlan({}, {}, fixed, {}, self.config.optimizer.ema)

    @cached_property
    def last_step(self) -> StepPlan:
        """Returns the knobs and the active updates of the step at which the weights were saved."""
        card = self.weights.card
        phase = Phase("inference", 0, 0, (), tuple(card.get("active", [MAIN])))
        return StepPlan(0, phase, {"lr": 0.0, **self.model.knobs, **card.get("knobs", {})})

    def load_for_evaluation(self) -> Self:
        """Puts both the raw and the EMA weights on the devices."""
        raw, ema = self.weights.raw, self.weights.ema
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
        return LoadedModel(
            self.name, self.config, self.model, self.facts, self.trainer, self.last_step, self.world
        )

    def module(self, kind: str) -> Any:
        """Builds an ordinary module of the config's framework, outside any trainer."""
        modules = backend_module(self.config.backend.name, "modules")
        weights, _ = self.weights.choose(kind, "weights")
        return modules.restored(self.situated_model, self.facts, weights, self.build_seed)

    def _check_fit(self, weights: Tensors) -> None:
        self.module_spec.check_fit(weights, f"The weights of {self.name}", self.optimization.fixed)


def _with_trained_classes(data: Data, trained: Facts) -> Data:
    """Makes the labels follow the class map that was saved with the weights."""
    if not data.val:
        raise UsageError("The dataset has no held-out examples to evaluate.")
    if data.facts.get("channels") != trained.get("channels"):
        raise UsageError(
            f"The data has {data.facts.get('channels')} channel(s), and the model was trained "
            f"on {trained.get('channels')}."
        )
    here, known = data.facts.get("class_names"), trained.get("class_names")
    if not here or not known or here == known:
        return data
    if unknown := [name for name in here if name not in known]:
        raise UsageError(f"The model was trained without these classes: {listing(unknown)}.")
    labels = np.array([known.index(name) for name in here], np.int32)
    facts = {**data.facts, "class_names": known, "num_classes": len(known)}
    return replace(data, val=_Relabelled(data.val, labels), facts=facts)


@dataclass(frozen=True)
class _Relabelled:
    source: Source
    labels: np.ndarray

    @property
    def buckets(self) -> Any:
        return getattr(self.source, "buckets", None)

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        batch = self.source.read(indices, draws)
        return batch | {"label": self.labels[batch["label"]]}
