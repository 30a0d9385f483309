"""Makes the batches of a pass over held-out data, and measures them without their padding."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.config.schema import Config
from twinstep.contracts.data import Batch, Source
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition
from twinstep.contracts.outputs import SCALAR, Totals
from twinstep.contracts.ranks import World
from twinstep.contracts.trainer import Pending
from twinstep.data import feeds
from twinstep.data.batches import EvalBatches, Share
from twinstep.data.loaders.batching import Gather
from twinstep.data.loaders.loader import Loader
from twinstep.data.prefetch import prefetched
from twinstep.errors import UsageError
from twinstep.training.totals import add_to

Rows = tuple[Batch, Any]
"""Holds this rank's share of a batch, and an index of the global batch's real rows."""
Evaluate = Callable[[Batch], Pending]


@dataclass(frozen=True)
class Pass:
    """Goes through the first `samples` examples of a fixed shuffle, in batches of one size."""

    config: Config
    definition: Definition
    source: Any
    world: World
    gather: Gather
    mode: str
    samples: int | None

    @property
    def batch_size(self) -> int:
        return self._given_size + -self._given_size % self.config.backend.total_devices

    @property
    def _given_size(self) -> int:
        config, source = self.config, self.source
        own = source.own_batch_size() if isinstance(source, Loader) else None
        microbatch = config.schedule.batch_size // config.backend.microbatches
        return config.eval.batch_size or own or microbatch

    @property
    def _share(self) -> Share:
        return Share(self.batch_size, self.world.rank, self.world.size)

    @property
    def count(self) -> int | None:
        """Returns the number of batches, or None for a stream of unknown length."""
        return len(self.batches)

    @functools.cached_property
    def batches(self) -> EvalBatches:
        if isinstance(self.source, Loader) and self.source.is_stream:
            raise UsageError("This needs random access to the held-out data, which is a stream.")
        prepare = functools.partial(self.definition.prepare, mode=self.mode)
        samples = min(filter(None, (len(self.source), self.samples)))
        return EvalBatches(self.source, prepare, self._share, self.config.seed, samples)

    def __iter__(self) -> Iterator[Rows]:
        for batch, real in self._read(feeds.workers_for(self.source, self.config.dataset.workers)):
            if feeds.needs_equal_shapes(self.source, self.config.backend.name, self.world.size):
                feeds.require_equal_shapes(batch, self.gather)
            yield batch, real

    def _read(self, workers: int) -> Iterator[Rows]:
        # Starting workers takes seconds, which only a long pass repays.
        workers *= len(self.batches) > 8 * workers
        with prefetched(self.batches, workers=workers) as stream:
            for number, batch in enumerate(stream):
                yield batch, slice(self.batches.unpadded(number))

    def totals(self, rows: Iterable[Rows], evaluate: Evaluate) -> Iterator[Totals]:
        pending = [(evaluate(batch), real) for batch, real in rows]
        for number, (result, real) in enumerate(pending):
            totals = result()
            scalars = [name.removeprefix(SCALAR) for name in totals if name.startswith(SCALAR)]
            if scalars and not self.definition.spans_batch:
                totals |= self._without_padding(scalars, number, real, evaluate)
            yield totals

    def _without_padding(
        self, scalars: list[str], number: int, real: Any, evaluate: Evaluate
    ) -> Totals:
        """Measures again those of a partial batch's metrics that are one value for all its rows.

        A model whose loss spans the batch would give other values for a smaller one, and must
        leave out the padding itself.
        """
        if real.stop == self.batch_size:
            return {}
        sums: dict[str, list[float]] = {}
        for piece, copies in self.batches.without_padding(
            number, self.config.backend.total_devices
        ):
            found = evaluate(piece)()
            add_to(sums, {n: (found[n][0] / copies, found[n][1] / copies) for n in scalars})
        return {name: (sums[name][0], sums[name][1]) for name in scalars}


class PassInOrder(Pass):
    """Goes through a loader's own batches, as far as `samples` examples."""

    @property
    def batch_size(self) -> int:
        return super().batch_size if self.source.is_stream else self._given_size

    @property
    def count(self) -> int | None:
        most = self.samples and -(-self.samples // self.batch_size)
        return min(filter(None, (most, self.source.steps_per_epoch(self.batch_size))), default=None)

    def _read(self, workers: int) -> Iterator[Rows]:
        config, devices = self.config, self.config.backend.total_devices
        if config.eval.batch_size and self.source.order.batch_sampler is not None:
            raise UsageError("eval.batch_size has no effect on a loader with a batch_sampler.")
        batching = feeds.batching_for(self.definition, self.mode, self._share, devices, config.seed)
        return feeds.held_out(self.source, batching, self.samples, workers, self.gather)

    def _without_padding(
        self, scalars: list[str], number: int, real: np.ndarray, evaluate: Evaluate
    ) -> Totals:
        if not real.all():
            warnings.warn(
                "The held-out stream's last batches are padded with repeated examples, which "
                "count in metrics that are one value for the batch. Return one for each example.",
                stacklevel=1,
            )
        return {}


def kind_of_pass(definition: Definition, source: Source | None) -> type[Pass]:
    is_hooked = isinstance(definition, HookedModel)
    return PassInOrder if isinstance(source, Loader) and (source.is_stream or is_hooked) else Pass
