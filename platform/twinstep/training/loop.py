"""Runs the training loop. Every rank of either backend runs it, and takes the same branches."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.data import Batch, Stream
from twinstep.contracts.signals import Signals
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.errors import RunError
from twinstep.schedule.timeline import Timeline
from twinstep.training.evaluation import Interrupted
from twinstep.training.evaluations import Evaluations
from twinstep.training.monitor import Diverged, Monitor
from twinstep.training.profiling import Profiler
from twinstep.training.reporter import Reporter
from twinstep.training.saver import Saver


@dataclass
class Loop:
    config: Config
    timeline: Timeline
    intervals: dict[str, int | None]
    backend: Backend
    trainer: Trainer
    evaluations: Evaluations | None
    monitor: Monitor
    saver: Saver
    reporter: Reporter
    signals: Signals
    profiler: Profiler
    step: int
    """Counts the completed steps."""
    _interrupted: bool = False
    _eval_seconds: float | None = None

    def fit(self, batches: Stream) -> bool:
        """Trains until the end, `run.stop_at` or a signal. Returns False after a signal."""
        self.signals.pulse.beat()
        try:
            if not self._agreed(self.reporter.has_evaluated(self.step)):
                self._evaluate_if_due()
            while self.step < self._last and not (self.monitor.stop or self._interrupted):
                if self.step in self.profiler.turns:
                    with self._pause():
                        self.profiler.start_or_stop(self.step)
                plan = self.timeline.at(self.step)
                self._train(plan, batches)
                if self._checkpoint_due(plan):
                    self._save()
                self._evaluate_if_due()
            self._save()
        except Diverged as error:
            self.saver.wait()
            raise RunError(f"{error} {self.saver.last_good()}") from None
        except BaseException:
            # A save under way can still succeed, unless it needs a rank that has died.
            with contextlib.suppress(RunError):
                self.saver.wait(timeout=10)
            raise
        with self.signals.pulse.while_saving():
            self.saver.finish()
        return self.step >= self._last and not self._interrupted

    @property
    def _last(self) -> int:
        return min(self.timeline.steps, self.config.run.stop_at or self.timeline.steps)

    def _train(self, plan: StepPlan, batches: Stream) -> None:
        started = time.perf_counter()
        batch = self._next_batch(plan, batches)
        waited = time.perf_counter() - started
        batch = self.monitor.with_flags(
            batch, stop=bool(self.signals.received), save=self.saver.overdue()
        )
        pending = self.trainer.step(batch, plan)
        timing = self.monitor.throughput.stepped(plan, batch, waited, batches.place.size)
        self.monitor.record(plan, batches.place, pending, timing)
        self.step += 1
        self.signals.pulse.beat()

    def _next_batch(self, plan: StepPlan, batches: Stream) -> Batch:
        return next(batches)

    def _checkpoint_due(self, plan: StepPlan) -> bool:
        return self.monitor.save or self.step == plan.phase.end or self._due("checkpoint.every")

    def _due(self, key: str) -> bool:
        interval = self.intervals[key]
        return interval is not None and self.step > 0 and self.step % interval == 0

    def _save(self) -> None:
        with self._pause(), self.signals.pulse.while_saving():
            self.saver.save(self.step, self.monitor.snapshot(), last=self.step >= self._last)
            self.monitor.save = False

    def _evaluate_if_due(self) -> None:
        full = self.step == self.timeline.steps or self._due("eval.every")
        quick = self._due("eval.quick_every")
        if not self.evaluations or not (full or quick):
            return
        if full and (self.config.checkpoint.keep_best or self._takes_long(self.evaluations)):
            self._save()
        with self._pause():
            plan, started = self.timeline.at(self.step - 1), time.perf_counter()
            try:
                results = self.evaluations.run(plan) if full else {}
                results |= self.evaluations.run_quick(plan) if quick else {}
            except Interrupted:
                self._interrupted = True  # nothing is logged, so the next attempt evaluates first
                return
            if full:
                self._eval_seconds = time.perf_counter() - started
            self.reporter.evaluated(self.step, results)

    def _takes_long(self, evaluations: Evaluations) -> bool:
        self.monitor.catch_up()
        expected = self._eval_seconds or evaluations.batch_count * self.monitor.seconds_per_step
        return self._agreed(expected >= self.config.checkpoint.before_eval_seconds)

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self.monitor.catch_up()
        started = time.perf_counter()
        yield
        self.monitor.throughput.discount(time.perf_counter() - started)

    def _agreed(self, flag: bool) -> bool:
        return any(self.backend.gather(flag))
