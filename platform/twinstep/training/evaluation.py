"""Makes passes over the held-out data with one set of weights."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep.config.schema import Config
from twinstep.contracts.capabilities import Predictor
from twinstep.contracts.data import Batch, Data
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition
from twinstep.contracts.outputs import SCALAR, Totals
from twinstep.contracts.ranks import World
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import EvalBatches, Share
from twinstep.data.feeds import (
    batching_for,
    held_out,
    needs_equal_shapes,
    require_equal_shapes,
    workers_for,
)
from twinstep.data.loaders.loader import Loader
from twinstep.data.prefetch import prefetched
from twinstep.errors import UsageError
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

    def outputs(
        self, method: str, samples: int | None = None, mode: str = "eval"
    ) -> Iterator[Batch]:
        """Yields what the twin's `method` returns for each held-out batch, as NumPy arrays.

        Every rank gets the global batch, without padding. `samples` limits the number of examples,
        and `mode` is passed to the definition's `prepare`.
        """
        for batch, real in self._with_real_rows(mode, samples):
            outputs = self.trainer.predict(method, batch, self.plan)
            yield {name: array[real] for name, array in outputs.items()}

    def metrics(self, mode: str, lasting: bool = False) -> dict[str, float]:
        """Makes one pass over the held-out data, and returns its mean metrics and counts.

        `mode` is `eval` or one of the model's variants. A `LightningModule` keeps what its hooks
        change only if the pass is `lasting`.
        """
        hooks, sums = self.trainer.hooks, dict[str, list[float]]()
        around = (
            hooks.evaluating(lasting, self.batch_count) if hooks else contextlib.nullcontext({})
        )
        with around as logged:
            for totals in self._totals(mode):
                add_to(sums, totals)
        counts = {
            name: sums[f"_{name}"][0] for name in ("examples", "damaged") if f"_{name}" in sums
        }
        return self.definition.summarise(means(sums) | logged, mode) | counts

    def batches(self, mode: str, samples: int | None = None) -> EvalBatches:
        """Returns this rank's share of the held-out batches, as `prepare` makes them in `mode`.

        They hold at most `samples` examples, and at most `eval.samples`. A partial batch is padded
        with rows whose `weight` is zero.
        """
        config, source = self.config, self.data.val
        assert source is not None
        if isinstance(source, Loader) and source.is_stream:
            raise UsageError("This needs random access to the held-out data, which is a stream.")
        return EvalBatches(
            source,
            functools.partial(self.definition.prepare, mode=mode),
            Share(self.batch_size, self.world.rank, self.world.size),
            config.seed,
            min(filter(None, (len(source), config.eval.samples, samples))),
        )

    def predictor(self) -> Predictor:
        """Returns the weights under evaluation, to be called on examples of your own."""
        config = replace(self.config, eval=replace(self.config.eval, batch_size=self.batch_size))
        parts = self.definition, self.data.facts, self.trainer, self.plan, self.world
        return LoadedModel("", config, *parts)

    @property
    def batch_size(self) -> int:
        """Returns the number of examples in a batch, over all devices."""
        config, source = self.config, self.data.val
        own = source.own_batch_size() if isinstance(source, Loader) else None
        size = config.eval.batch_size or own
        size = size or config.schedule.batch_size // config.backend.microbatches
        may_be_uneven = self._loader_in_order and not self._loader_in_order.is_stream
        return size if may_be_uneven else size + -size % config.backend.total_devices

    @property
    def batch_count(self) -> int | None:
        """Returns the number of batches in a pass, or None for a stream of unknown length."""
        if not (loader := self._loader_in_order):
            return len(self.batches("eval"))
        most = self.config.eval.samples and -(-self.config.eval.samples // self.batch_size)
        return min(filter(None, (most, loader.steps_per_epoch(self.batch_size))), default=None)

    def in_order(self, mode: str = "eval", samples: int | None = None) -> Iterator[Batch]:
        """Yields this rank's share of the held-out batches, in the order of the data."""
        return (batch for batch, _ in self._in_order(mode, samples))

    @property
    def _loader_in_order(self) -> Loader | None:
        """Returns the held-out loader, if its batches cannot be formed anew from a shuffle."""
        source, is_hooked = self.data.val, isinstance(self.definition, HookedModel)
        return source if isinstance(source, Loader) and (source.is_stream or is_hooked) else None

    def _in_order(self, mode: str, samples: int | None) -> Iterator[tuple[Batch, np.ndarray]]:
        config, model, loader = self.config, self.definition, self.data.val
        if not isinstance(loader, Loader):
            raise UsageError("This needs a DataLoader, or a split that has a _target_ of its own.")
        if config.eval.batch_size and loader.order.batch_sampler is not None:
            raise UsageError("eval.batch_size has no effect on a loader with a batch_sampler.")
        share = Share(self.batch_size, self.world.rank, self.world.size)
        batching = batching_for(model, mode, share, config.backend.total_devices, config.seed)
        samples = min(filter(None, (config.eval.samples, samples)), default=None)
        workers = workers_for(loader, config.dataset.workers)
        for batch, real in held_out(loader, batching, samples, workers, self.gather):
            yield self._unless_stopped(batch), real

    def _with_real_rows(self, mode: str, samples: int | None) -> Iterator[tuple[Batch, Any]]:
        if self._loader_in_order:
            return self._in_order(mode, samples)
        batches = self.batches(mode, samples)
        return ((each, slice(batches.unpadded(n))) for n, each in enumerate(self._read(batches)))

    def _totals(self, mode: str) -> Iterator[Totals]:
        found = self._with_real_rows(mode, None)
        pending = [(self.trainer.evaluate(batch, self.plan), real) for batch, real in found]
        batches = None if self._loader_in_order else self.batches(mode)
        for number, (result, real) in enumerate(pending):
            totals = result()
            if not batches and not real.all() and any(n.startswith(SCALAR) for n in totals):
                warnings.warn(
                    "The held-out stream's last batches are padded with repeated examples, which "
                    "count in metrics that are one value for the batch. Return one per example.",
                    stacklevel=1,
                )
            yield self._without_padding(totals, batches, number) if batches else totals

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
        workers = workers_for(batches.source, self.config.dataset.workers)
        workers *= len(batches) > 8 * workers
        with prefetched(batches, workers=workers) as stream:
            yield from map(self._unless_stopped, stream)

    def _unless_stopped(self, batch: Batch) -> Batch:
        if needs_equal_shapes(self.data.val, self.config.backend.name, self.world.size):
            require_equal_shapes(batch, self.gather)
        if self.should_stop():
            raise Interrupted
        return batch
