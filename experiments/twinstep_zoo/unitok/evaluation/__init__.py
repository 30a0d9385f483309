"""Builds UniTok's evaluators, which measure what the losses do not.

Building them locates every file that they need, so a missing one is reported early.
"""

import functools

from twinstep import Evaluator
from twinstep_zoo.unitok.evaluation.fidelity import Fidelity
from twinstep_zoo.unitok.evaluation.held_out import held_out, reconstructions
from twinstep_zoo.unitok.evaluation.zero_shot import ZeroShot, class_names
from twinstep_zoo.unitok.settings import Settings

__all__ = ["class_names", "evaluators"]


def evaluators(settings: Settings) -> list[Evaluator]:
    found: list[Evaluator] = [reconstructions, functools.partial(held_out, settings)]
    found.append(ZeroShot(settings))
    if settings.scoring.features:
        found.append(Fidelity(settings.scoring.features))
    return found
