"""Records a profiler trace of the steps that `log.profile` names."""

import contextlib
from pathlib import Path

from twinstep import terminal
from twinstep.contracts.backend import Backend
from twinstep.errors import UsageError


class Profiler(contextlib.ExitStack):
    """Starts and ends the trace. Closing it ends a trace that a stop has cut short."""

    def __init__(
        self, span: tuple[int, int] | None, steps: range, backend: Backend, run: Path, rank: int
    ) -> None:
        """Takes the `span` to trace and the `steps` left in this attempt, both counted from 1."""
        super().__init__()
        if span and span[0] >= steps.stop:
            raise UsageError(
                f"log.profile={list(span)} starts after the last step, {steps.stop - 1}."
            )
        self._backend = backend
        self.turns: tuple[int, ...] = ()
        """Holds the numbers of completed steps at which the trace starts and ends."""
        if span and (first := max(span[0], steps.start)) <= span[1]:
            self.turns = first - 1, span[1]
            self._folder = run / "profile" / f"{first}-{span[1]}" / f"rank-{rank}"

    def start_or_stop(self, step: int) -> None:
        self.close()
        if step == self.turns[0]:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.callback(terminal.say, f"The trace is in {terminal.pasteable(self._folder)}")
            self.enter_context(self._backend.tracing(self._folder))
