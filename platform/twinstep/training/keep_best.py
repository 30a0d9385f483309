"""Checks, before the first step, that `checkpoint.keep_best` names a metric."""

from collections.abc import Collection
from dataclasses import replace

from twinstep.errors import UsageError, suggest
from twinstep.training.evaluation import Evaluation, held_out_pass
from twinstep.training.evaluations import Evaluations


def check_keep_best(evaluation: Evaluation, logged: Collection[str]) -> None:
    """Looks for the name among those `logged`, then in one batch, and then in a whole pass."""
    config, name = evaluation.config, evaluation.config.checkpoint.keep_best
    if not name or (name.startswith("eval") and name in logged):
        return
    if not evaluation.data.val:
        raise UsageError(f"checkpoint.keep_best={name}, but the data has no held-out examples.")
    size = held_out_pass(evaluation).batch_size
    one_batch = replace(evaluation, config=replace(config, eval=replace(config.eval, samples=size)))
    if name in Evaluations(one_batch, evaluators=False).run(evaluation.plan, lasting=False):
        return
    evaluations = Evaluations(evaluation)
    found = evaluations.run(evaluation.plan, lasting=False)
    found |= evaluations.run_quick(evaluation.plan) if config.eval.quick_every else {}
    if name not in found:
        raise UsageError(f"checkpoint.keep_best={name} is not a metric. {suggest(name, found)}")
