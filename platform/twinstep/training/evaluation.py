"""Gives evaluators one set of weights and the held-out data."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from twinstep.config.schema import Config
from twinstep.contracts.capabilities import Predictor
from twinstep.contracts.data import Batch, Data
from twinstep.contracts.model import Definition
from twinstep.contracts.ranks import World
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import EvalBatches
from twinstep.training.eval_sets import OpenSet
from twinstep.training.held_out import Pass, Rows, kind_of_pass
from twinstep.training.predictor import LoadedModel
from twinstep.training.totals import add_to, means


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
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Returns every rank's JSON value, in order of rank."""
    sets: tuple[OpenSet, ...] = ()
    """Holds the further evaluation sets. An evaluator is called once for each, as `data.val`."""
    accelerator: str = "cpu"
    """Holds `cpu`, `gpu` or `tpu`."""

    def outputs(
        self, method: str, samples: int | None = None, mode: str = "eval"
    ) -> Iterator[Batch]:
        """Yields what the twin's `method` returns for each held-out batch, as NumPy arrays.

        Every rank gets the global batch, without padding. `samples` limits the number of examples,
        and `mode` is passed to the definition's `prepare`.
        """
        for batch, real in _until_stopped(held_out_pass(self, mode, samples), self.should_stop):
            outputs = self.trainer.predict(method, batch, self.plan)
            yield {name: array[real] for name, array in outputs.items()}

    def metrics(self, mode: str, lasting: bool = False) -> dict[str, float]:
        """Makes one pass over the held-out data, and returns its mean metrics and counts.

        `mode` is `eval` or one of the model's variants. A `LightningModule` keeps what its hooks
        change only if the pass is `lasting`.
        """
        return measure([self], mode, lasting)[0]

    def batches(self, mode: str, samples: int | None = None) -> EvalBatches:
        """Returns this rank's share of the held-out batches, as `prepare` makes them in `mode`.

        They hold at most `samples` examples, and at most `eval.samples`. A partial batch is padded
        with rows whose `weight` is zero.
        """
        return held_out_pass(self, mode, samples).batches

    def predictor(self) -> Predictor:
        """Returns the weights under evaluation, to be called on examples of your own."""
        size = held_out_pass(self).batch_size
        config = replace(self.config, eval=replace(self.config.eval, batch_size=size))
        parts = self.definition, self.data.facts, self.trainer, self.plan, self.world
        return LoadedModel("", config, *parts, self.accelerator)


def _until_stopped(rows: Iterable[Rows], should_stop: Callable[[], bool]) -> Iterator[Rows]:
    for each in rows:
        if should_stop():
            raise Interrupted
        yield each


def on_set(evaluation: Evaluation, chosen: OpenSet) -> Evaluation:
    """Returns an evaluation of the same weights on one set, and under that set's settings."""
    config, own = evaluation.config, chosen.settings
    dataset = own.dataset or config.dataset
    config = replace(
        config,
        dataset=replace(dataset, workers=dataset.workers or config.dataset.workers),
        eval=replace(config.eval, samples=own.samples or config.eval.samples),
    )
    return replace(evaluation, config=config, data=chosen.data, sets=())


def measure(evaluations: Sequence[Evaluation], mode: str, lasting: bool) -> list[dict[str, float]]:
    """Makes a pass over the data of each, and returns its mean metrics and counts.

    To a `LightningModule`, the passes are the loaders of one validation epoch.
    """
    first, passes = evaluations[0], [held_out_pass(each, mode) for each in evaluations]
    hooks = first.trainer.hooks
    evaluate = functools.partial(first.trainer.evaluate, plan=first.plan)
    sums: list[dict[str, list[float]]] = [{} for _ in passes]
    epoch = hooks and hooks.evaluating(lasting, [each.count for each in passes])
    with epoch or nullcontext([{}] * len(passes)) as logged:
        for number, rows in enumerate(passes):
            if hooks:
                hooks.begin_loader(number)
            for totals in rows.totals(_until_stopped(rows, first.should_stop), evaluate):
                add_to(sums[number], totals)
    results = [
        first.definition.summarise(means(found) | own, mode)
        | {name: found[f"_{name}"][0] for name in ("examples", "damaged") if f"_{name}" in found}
        for found, own in zip(sums, logged, strict=True)
    ]
    for each, metrics in zip(evaluations, results, strict=True):
        if each.data.val_lacks_labels:
            for name in first.definition.label_metrics or ():
                metrics.pop(name, None)
    return results


def held_out_pass(evaluation: Evaluation, mode: str = "eval", samples: int | None = None) -> Pass:
    config, definition, source = evaluation.config, evaluation.definition, evaluation.data.val
    samples = min(filter(None, (config.eval.samples, samples)), default=None)
    kind = kind_of_pass(definition, source)
    return kind(config, definition, source, evaluation.world, evaluation.gather, mode, samples)
