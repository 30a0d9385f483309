"""Runs the training loop. Every rank of either backend runs it, and takes the same branches."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.data import Batch, Stream
from twinstep.contracts.signals import Signals
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.errors import RunError
from twinstep.host.tuning import HeapGuard
from twinstep.schedule.timeline import Timeline
from twinstep.steering.steering import Steering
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
    steering: Steering
    signals: Signals
    profiler: Profiler
    step: int
    """Counts the completed steps."""
    _heap: HeapGuard = field(default_factory=HeapGuard)
    _interrupted: bool = False
    _eval_seconds: float | None = None

    def fit(self, batches: Stream) -> bool:
        """Trains until the end, `run.stop_at` or a signal. Returns False after a signal."""
        self.signals.pulse.beat()
        try:
            self._evaluate_if_due()
            while self.step < self._last and not (self.monitor.stop or self._interrupted):
                if self.step in self.profiler.turns:
                    with self._pause():
                        self.profiler.start_or_stop(self.step)
                plan = self.timeline.at(self.step)
                self._train(plan, batches)
                if self.steering.decides_each_step(plan.phase):
                    self.monitor.catch_up()
                    self.steering.decide(self.step)
                if self.monitor.save or self._ends_phase or self._due("checkpoint.every"):
                    self._save()
                self._evaluate_if_due()
                if self._ends_phase:  # The evaluation may have ended it.
                    self._save()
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
    def is_finished(self) -> bool:
        return self.step == self.timeline.steps or self.steering.log.stop is not None

    @property
    def _last(self) -> int:
        end = self.step if self.is_finished else self.timeline.steps
        return min(end, self.config.run.stop_at or end)

    @property
    def _ends_phase(self) -> bool:
        return any(self.step == phase.end for phase in self.timeline.possible_phases)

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
        if self.saver.is_writing:
            self._heap.excuse()
        self._heap.stepped(self.trainer.compilations())
        self.signals.pulse.beat()

    def _next_batch(self, plan: StepPlan, batches: Stream) -> Batch:
        return next(batches)

    def _due(self, key: str) -> bool:
        interval = self.intervals[key]
        return interval is not None and self.step > 0 and self.step % interval == 0

    def _save(self) -> None:
        with self._pause(), self.signals.pulse.while_saving():
            self.saver.save(self.step, self.monitor.snapshot(), last=self.step >= self._last)
            self.monitor.save = False
        self._heap.excuse()  # A new phase also begins after a save.

    def _evaluate_if_due(self) -> None:
        full, quick = self.is_finished or self._due("eval.every"), self._due("eval.quick_every")
        if not self.evaluations or not (full or quick):
            return
        is_new = not self._agreed(bool(self.reporter.evaluation(self.step)))
        was_told_last = is_new and self.is_finished
        if is_new:
            if full and (self.config.best or self._takes_long(self.evaluations)):
                self._save()
            self._evaluate(self.evaluations, full, quick)
        if not full or self._interrupted:
            return
        # The log is read, since the checkpoint of this step may be older than its evaluation.
        with self._pause():
            self.steering.evaluated(self.step, self.reporter.evaluation(self.step))
        if self.steering.log.stop and not was_told_last and self.evaluations.has_evaluators:
            self._evaluate(self.evaluations, lasting=False)  # Some measure only at a run's end.

    def _evaluate(
        self, evaluations: Evaluations, full: bool = True, quick: bool = False, lasting: bool = True
    ) -> None:
        self._heap.excuse()
        with self._pause():
            plan = replace(self.timeline.at(self.step - 1), last=self.is_finished)
            started = time.perf_counter()
            try:
                results = evaluations.run(plan, lasting) if full else {}
                results |= evaluations.run_quick(plan) if quick else {}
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
