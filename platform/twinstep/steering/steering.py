"""Shares the decisions of rank 0's callbacks, so that every rank follows them at the same step."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from twinstep import terminal
from twinstep.contracts.events import Ended, Ending
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import Phase, StepPlan
from twinstep.steering.decision_log import DecisionLog, Entry
from twinstep.steering.dispatch import Callbacks


class Steering:
    """Has `callbacks` on rank 0 alone. The methods that decide are called by all ranks together."""

    def __init__(
        self,
        log: DecisionLog,
        callbacks: Callbacks | None,
        gather: Callable[[Any], list[Any]],
        last_evaluated: int,
    ) -> None:
        self.log, self._callbacks, self._gather = log, callbacks, gather
        self._last_evaluated = last_evaluated
        self._stepwise: dict[str, bool] = {}

    def stepped(self, plan: StepPlan, totals: Totals) -> None:
        if self._callbacks:
            self._callbacks.stepped(plan, totals)

    def decides_each_step(self, phase: Phase) -> bool:
        if phase.name not in self._stepwise:
            mine = bool(self._callbacks and self._callbacks.decide_each_step(phase.name))
            self._stepwise[phase.name] = any(self._gather(mine))
        return self._stepwise[phase.name]

    def evaluated(self, step: int, row: Mapping[str, float | None]) -> None:
        """Decides by an evaluation, unless the run did so before it saved its checkpoint."""
        if step > self._last_evaluated:
            self._last_evaluated = step
            if self._callbacks:
                self._callbacks.evaluated(step, row)
            self.decide(step)

    def decide(self, step: int) -> None:
        """Follows what the callbacks have proposed since the last call."""
        proposals = self._callbacks.take_proposals() if self._callbacks else []
        mine = [asdict(self.log.entry_for(step, *each)) for each in proposals]
        for fields in self._gather(mine)[0]:
            if (entry := self.log.follow(Entry(**fields))) and self._callbacks:
                terminal.say(str(entry))

    def ended(self, step: int, status: Ending) -> None:
        if self._callbacks:
            self._callbacks.ended(Ended(step, status))

    def snapshot(self) -> dict[str, Any]:
        """Returns what a checkpoint holds of this. It is empty for a run that needs nothing."""
        states = self._callbacks.snapshot() if self._callbacks else {}
        saved = {"callbacks": states, "decisions": self.log.snapshot()}
        return saved | {"last_evaluated": self._last_evaluated} if any(saved.values()) else {}
