"""Defines UniTok's evaluator, which measures what the losses do not.

Building it locates every file that it needs, so a missing one is reported early.
"""

from typing import Any

from twinstep import Evaluation, terminal
from twinstep_zoo.unitok.evaluation.fidelity import Fidelity
from twinstep_zoo.unitok.evaluation.held_out import held_out, reconstructions
from twinstep_zoo.unitok.evaluation.zero_shot import ZeroShot, class_names, problem_with_names
from twinstep_zoo.unitok.settings import Settings

__all__ = ["Scores", "class_names", "problem_with_names"]


class Scores:
    """Computes every score that the data allows, or only the one that its protocol is for."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._zero_shot = settings, ZeroShot(settings)
        self._fidelity = Fidelity(settings.scoring.features) if settings.scoring.features else None

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        protocol, samples = evaluation.data.facts.get("protocol"), evaluation.config.eval.samples
        if protocol and samples and samples < (count := len(evaluation.data.val or ())):
            terminal.warn(
                f"Only {samples:,} of the {count:,} pictures are scored. For the published "
                "protocol, add eval.samples=null."
            )
        if protocol == "zero_shot":
            return self._zero_shot.of_held_out(evaluation)
        results: dict[str, Any] = reconstructions(evaluation)
        if not protocol:
            results |= held_out(self._settings, evaluation) | self._zero_shot(evaluation)
        return results | (self._fidelity(evaluation) if self._fidelity else {})
