"""Opens an experiment's stream of training batches."""

import contextlib
from collections.abc import Iterator

from twinstep.contracts.data import Stream
from twinstep.data import feeds
from twinstep.data.loaders import streams
from twinstep.data.loaders.loader import Loader
from twinstep.data.streamed import StreamedBatches, streamed
from twinstep.experiment.stages import Experiment
from twinstep.training.resume import Start


@contextlib.contextmanager
def training_stream(experiment: Experiment, start: Start) -> Iterator[Stream]:
    """Yields this rank's batches from `start` on."""
    config, source = experiment.config, experiment.data.train
    overfits = config.debug == "overfit"
    workers = 0 if overfits else feeds.workers_for(source, config.dataset.workers)
    with _feed(experiment, Start(0, {}) if overfits else start, workers) as feed:
        if feeds.needs_equal_shapes(source, config.backend.name, experiment.world.size):
            feed = feeds.with_equal_shapes(feed, experiment.gather)
        yield (
            feeds.repeating_first(feed, start.step, experiment.steps_per_epoch)
            if overfits
            else feed
        )


@contextlib.contextmanager
def _feed(experiment: Experiment, start: Start, workers: int) -> Iterator[Stream]:
    config, source, gather = experiment.config, experiment.data.train, experiment.gather
    if not isinstance(source, Loader):
        with _from_batches(experiment, start, workers) as feed:
            yield feed
        return
    devices = config.backend.total_devices
    batching = feeds.batching_for(experiment.model, "train", experiment.share, devices, config.seed)
    if not source.is_stream:
        with feeds.from_sampler(source, batching, start.step, workers, gather) as feed:
            yield feed
        return
    with streams.opened(source, batching, workers, gather) as stream:
        if isinstance(start.position, list):
            stream.resume(start.position, config.run.accept_changes)
        yield feeds.from_stream(stream, start.step)


def _from_batches(
    experiment: Experiment, start: Start, workers: int
) -> contextlib.AbstractContextManager[Stream]:
    if not isinstance(batches := experiment.train_batches(), StreamedBatches):
        return feeds.from_steps(batches, start.step, workers)

    def is_logged(step: int) -> bool:
        return step % experiment.config.log.every == 0 or step == experiment.timeline.steps

    # Under `run.accept_changes`, the position may be that of a loader.
    position = start.position if isinstance(start.position, dict) else None
    return streamed(batches, start.step, position, workers, experiment.gather, is_logged)
