"""Evaluates the raw and the averaged weights, each in the default mode and in every variant."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep.config.schema import Config
from twinstep.contracts.capabilities import Predictor
from twinstep.contracts.data import Batch, Data
from twinstep.contracts.model import Definition
from twinstep.contracts.outputs import SCALAR, Totals
from twinstep.contracts.ranks import World
from twinstep.contracts.seeding import seeded
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import EvalBatches, Share
from twinstep.data.prefetch import prefetched
from twinstep.training.predictor import LoadedModel
from twinstep.training.totals import add_to, means

Results = dict[str, Any]
"""Holds numbers, and pictures as uint8 arrays of shape (height, width, 1 or 3), by name."""


class Interrupted(Exception):
    pass


@dataclass(frozen=True)
class Evaluation:
    """Gives an `Evaluator` the weights under evaluation and the held-out data.

    All ranks must call its methods together.
    """

    config: Config
    """Holds the run's config."""
    definition: Definition
    """Holds the model's definition."""
    data: Data
    """Holds the data, whose `val` split is evaluated."""
    trainer: Trainer
    """Holds the weights on the devices."""
    world: World
    """Gives this process's `rank`, and the number of ranks as `size`."""
    plan: StepPlan
    """Gives the phase and the knobs that the twin is called with."""
    should_stop: Callable[[], bool]
    """Says whether a signal has asked the run to stop. It is called before each batch."""

    def outputs(
        self, method: str, samples: int | None = None, mode: str = "eval"
    ) -> Iterator[Batch]:
        """Yields what the twin's `method` returns for each held-out batch, as NumPy arrays.

        Every rank gets the global batch, without padding. `samples` limits the number of examples,
        and `mode` is passed to the definition's `prepare`.
        """
        batches = self.batches(mode, samples)
        for number, batch in enumerate(self._read(batches)):
            real = batches.unpadded(number)
            outputs = self.trainer.predict(method, batch, self.plan)
            yield {name: array[:real] for name, array in outputs.items()}

    def metrics(self, mode: str) -> dict[str, float]:
        """Makes one pass over the held-out data, and returns its mean metrics and counts.

        `mode` is `eval` or one of the model's variants.
        """
        batches = self.batches(mode)
        pending = [self.trainer.evaluate(each, self.plan) for each in self._read(batches)]
        sums: dict[str, list[float]] = {}
        for number, result in enumerate(pending):
            add_to(sums, self._without_padding(result(), batches, number))
        counts = {
            name: sums[f"_{name}"][0] for name in ("examples", "damaged") if f"_{name}" in sums
        }
        return self.definition.summarise(means(sums), mode) | counts

    def batches(self, mode: str, samples: int | None = None) -> EvalBatches:
        """Returns this rank's share of the held-out batches, as `prepare` makes them in `mode`.

        They hold at most `samples` examples, and at most `eval.samples`. A partial batch is padded
        with rows whose `weight` is zero.
        """
        config, source = self.config, self.data.val
        assert source is not None
        size = config.eval.batch_size or config.schedule.batch_size // config.backend.microbatches
        return EvalBatches(
            source,
            functools.partial(self.definition.prepare, mode=mode),
            Share(size, self.world.rank, self.world.size),
            config.seed,
            min(filter(None, (len(source), config.eval.samples, samples))),
        )

    def predictor(self) -> Predictor:
        """Returns the weights under evaluation, to be called on examples of your own."""
        size = self.batches("eval").share.batch_size
        config = replace(self.config, eval=replace(self.config.eval, batch_size=size))
        parts = self.definition, self.data.facts, self.trainer, self.plan, self.world
        return LoadedModel("", config, *parts)

    def _without_padding(self, totals: Totals, batches: EvalBatches, number: int) -> Totals:
        """Measures again those of a partial batch's metrics that are one value for all its rows.

        A model whose loss spans the batch would give other values for a smaller one, and must
        leave out the padding itself.
        """
        scalars = [name.removeprefix(SCALAR) for name in totals if name.startswith(SCALAR)]
        is_whole = batches.unpadded(number) == batches.share.batch_size
        if is_whole or not scalars or self.definition.spans_batch:
            return totals
        sums: dict[str, list[float]] = {}
        for piece, copies in batches.without_padding(number, self.config.backend.total_devices):
            found = self.trainer.evaluate(piece, self.plan)()
            add_to(sums, {n: (found[n][0] / copies, found[n][1] / copies) for n in scalars})
        return totals | {name: (sums[name][0], sums[name][1]) for name in scalars}

    def _read(self, batches: EvalBatches) -> Iterator[Batch]:
        # Starting workers takes seconds, which only a long pass repays.
        workers = self.config.dataset.workers or 0
        workers *= len(batches) > 8 * workers
        with prefetched(batches, workers=workers) as stream:
            for batch in stream:
                if self.should_stop():
                    raise Interrupted
                yield batch


class Evaluations:
    def __init__(self, evaluation: Evaluation, evaluators: bool = True) -> None:
        self._template = evaluation
        settings, definition = evaluation.config.eval, evaluation.definition
        self._variants = definition.variants if settings.variants is None else settings.variants
        self._weights = (
            ["eval"] if evaluation.config.optimizer.ema is None else ["eval", "eval_ema"]
        )
        self._evaluators = definition.evaluators() if evaluators else []
        with seeded(evaluation.config.seed):
            self._evaluators += [
                each.build() for each in settings.evaluators.values() if evaluators
            ]

    @property
    def batch_count(self) -> int:
        return len(self._template.batches("eval")) * len(self._weights) * (1 + len(self._variants))

    def run_quick(self, plan: StepPlan) -> Results:
        """Evaluates the raw weights on fixed samples of both splits, and drops any pictures."""
        config, data = self._template.config, self._template.data
        results: Results = {}
        config = replace(config, eval=replace(config.eval, samples=config.eval.quick_samples))
        for prefix, source in {"eval_quick": data.val, "eval_quick_train": data.train}.items():
            sampled = replace(data, val=source)
            evaluation = replace(self._template, config=config, data=sampled, plan=plan)
            results |= _prefixed(prefix, evaluation.metrics("eval"))
            results |= self.run_evaluators(prefix, evaluation)
        return {name: value for name, value in results.items() if not np.ndim(value)}

    def run(self, plan: StepPlan) -> Results:
        evaluation = replace(self._template, plan=plan)
        results: Results = {}
        for prefix in self._weights:
            averaged = prefix == "eval_ema"
            with evaluation.trainer.using_ema() if averaged else contextlib.nullcontext():
                results |= _prefixed(prefix, evaluation.metrics("eval"))
                for variant in self._variants:
                    results |= _prefixed(f"{prefix}_{variant}", evaluation.metrics(variant))
                results |= self.run_evaluators(prefix, evaluation)
        return results

    def run_evaluators(self, prefix: str, evaluation: Evaluation) -> Results:
        found = (evaluator(evaluation).items() for evaluator in self._evaluators)
        return _prefixed(prefix, {name: value for items in found for name, value in items})


def _prefixed(prefix: str, results: Mapping[str, Any]) -> Results:
    return {f"{prefix}/{name}": v if np.ndim(v) else float(v) for name, v in results.items()}
