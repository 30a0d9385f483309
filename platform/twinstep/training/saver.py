"""Saves checkpoints in the background, and prunes old ones once a new one is whole."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from twinstep.config.schema import CheckpointConfig
from twinstep.contracts.store import CheckpointStore
from twinstep.contracts.trainer import Saving, Trainer
from twinstep.errors import RunError
from twinstep.runs.checkpoint_files import STATE
from twinstep.runs.storage import StorageError
from twinstep.schedule.timeline import Timeline
from twinstep.training.reporter import Reporter


class Saver:
    def __init__(
        self,
        settings: CheckpointConfig,
        store: CheckpointStore,
        trainer: Trainer,
        reporter: Reporter,
        contents: Callable[[int], dict[str, Any]],
        timeline: Timeline,
        start: int,
    ) -> None:
        self._settings, self._store, self._trainer = settings, store, trainer
        self._reporter, self._contents, self._timeline = reporter, contents, timeline
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._saved_at = time.monotonic()
        self._started = self._whole = start

    @property
    def is_writing(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def overdue(self) -> bool:
        if self._error:
            self.wait()
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, metric_state: dict[str, Any], last: bool) -> None:
        """Begins a save. The `last` one stays staged, so that the export need not download it."""
        if step == self._started:
            return
        self.wait()
        self._started, self._saved_at = step, time.monotonic()
        try:
            saving = self._trainer.save(self._store.staging(step) / STATE)
        except OSError as error:
            raise self._failure(error) from error
        contents = self._contents(step) | {"layout": saving.layout, "tally": metric_state}
        contents["logged_until"] = self._reporter.logged_until()
        self._thread = threading.Thread(target=self._publish, args=(saving, step, contents, last))
        self._thread.daemon = True
        self._thread.start()

    def wait(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)
        if error := self._error:
            self._error = None
            raise self._failure(error) from error

    def last_good(self) -> str:
        if not self._whole:
            return "There is no checkpoint yet."
        return f"The last good checkpoint is {self._store.describe(self._whole)}"

    def finish(self) -> None:
        """Prunes once more, now that the last evaluation is known."""
        self.wait()
        self._prune()

    def _prune(self) -> None:
        if self._reporter.writes:
            steps = self._store.deletable()
            ends = [phase.end for phase in self._timeline.phases]
            best = self._reporter.best_among(steps)
            for step in set(steps) - kept(steps, self._settings, ends, best):
                self._store.delete(step)

    def _publish(self, saving: Saving, step: int, contents: dict[str, Any], last: bool) -> None:
        try:
            saving.wait()
            if self._reporter.writes:
                self._reporter.sync()
                self._store.publish(step, contents, saving.shapes, saving.own_files)
                if not last:
                    self._store.discard_staged(step)
            else:
                self._store.hand_in(step, saving.own_files)
            self._whole = step
            self._prune()
        except BaseException as error:  # torch's CheckpointException is not an Exception
            self._error = error

    def _failure(self, error: BaseException) -> RunError:
        if self._reporter.writes:
            # Other ranks may still be writing, or the bucket be gone. The next attempt clears up.
            with contextlib.suppress(OSError, StorageError):
                self._store.clear_staging()
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(
            words in str(error) for words in ("No space left", "Disk quota exceeded")
        )
        worded = isinstance(error, RunError | StorageError)
        cause = str(error).rstrip(".") if worded else repr(error)
        cause = "the disk is full (free some space, or set checkpoint.dir)" if full else cause
        return RunError(
            f"The checkpoint at step {self._started} could not be saved in "
            f"{self._store.describe()}: {cause}. {self.last_good()}"
        )


def kept(
    steps: Collection[int],
    settings: CheckpointConfig,
    phase_ends: Collection[int],
    best: int | None,
) -> set[int]:
    keep = set(sorted(steps)[-(settings.keep_last or len(steps)) :])
    keep |= {step for step in steps if settings.keep_every and step % settings.keep_every == 0}
    keep |= {step for step in steps if settings.keep_phase_ends and step in phase_ends}
    return keep | {best} if best else keep
