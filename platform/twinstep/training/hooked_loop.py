"""Extends the loop for a model with hooks of its own."""

from dataclasses import dataclass, field

from twinstep.contracts.data import Batch, Stream
from twinstep.contracts.hooks import Hooks
from twinstep.contracts.step import StepPlan
from twinstep.training.loop import Loop


@dataclass
class HookedLoop(Loop):
    """Holds a checkpoint back until its step's hooks have run, since they change the state."""

    hooks: Hooks = field(kw_only=True)
    _step_is_open: bool = False
    _epoch_is_over: bool = False
    _save_is_held: bool = False

    def _next_batch(self, plan: StepPlan, batches: Stream) -> Batch:
        batch = super()._next_batch(plan, batches)
        self._step_is_open, self._epoch_is_over = True, batches.place.last
        self.hooks.begin_step(plan.step, batches.place)
        return batch

    def _due(self, key: str) -> bool:
        if key == "eval.every" and self.intervals[key] is None:
            return self._epoch_is_over
        return super()._due(key)

    def _save(self) -> None:
        if self._step_is_open:
            self._save_is_held = True
        else:
            super()._save()

    def _evaluate_if_due(self) -> None:
        if not self._step_is_open:
            return
        super()._evaluate_if_due()
        last = self.is_finished
        log = last or self.step % self.config.log.every == 0
        if metrics := self.hooks.end_step(last, log):
            with self._pause():
                self.reporter.log(self.step, {f"train/{n}": v for n, v in metrics.items()})
        self._step_is_open = False
        if self._save_is_held:
            self._save_is_held = False
            self._save()
