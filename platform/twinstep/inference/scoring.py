"""Evaluates each set of weights for `eval`, and also their ensemble if there are several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinstep import terminal
from twinstep.config.serialization import training_settings
from twinstep.contracts.data import Batch
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.host import files
from twinstep.inference.trained import Trained
from twinstep.results.closing import show_metrics
from twinstep.runs.media import save_picture, split_results
from twinstep.runs.metrics_log import jsonable
from twinstep.training.evaluation import Evaluation
from twinstep.training.evaluations import Evaluations, Results


def score(members: Sequence[Trained], output: Path | None) -> None:
    evaluations = [each.evaluation(each.last_step) for each in members]
    results = [
        (member.name, _named_for(member.split, Evaluations(each).run(each.plan)))
        for member, each in zip(members, evaluations, strict=True)
    ]
    if len(members) > 1 and (together := _ensemble(members, evaluations[0])):
        results.append(("ensemble", together))
    for hooks in filter(None, (each.trainer.hooks for each in members)):
        hooks.tear_down()
    if members[0].world.rank > 0:
        return
    report = []
    for number, (name, found) in enumerate(results):
        numbers, pictures = split_results(found)
        terminal.say(name, style="bold")
        show_metrics(numbers)
        report.append({"weights": name, "metrics": jsonable(numbers)})
        for key, pixels in pictures.items() if output else ():
            save_picture(Path(output or "", "media", str(number)), key, pixels)
    if output:
        output.mkdir(parents=True, exist_ok=True)
        files.write_json(output / "results.json", report)
        terminal.say(f"Written to {terminal.pasteable(output)}")


def _named_for(split: str, results: Results) -> Results:
    """Puts the name of any split but `val` in the place of `eval`, as in `test_ema/loss`."""
    prefix = "eval" if split == "val" else split
    return {prefix + name.removeprefix("eval"): value for name, value in results.items()}


def _ensemble(members: Sequence[Trained], first: Evaluation) -> Results:
    def kind(member: Trained) -> Any:
        return training_settings(member.config.model), training_settings(member.config.dataset)

    if any(kind(each) != kind(members[0]) for each in members):
        terminal.say("There is no ensemble, because the models or their datasets differ.")
        return {}
    averaged = replace(first, trainer=cast(Trainer, _Averaged(members)))
    return Evaluations(averaged).run_evaluators("ensemble", averaged)


@dataclass(frozen=True)
class _Averaged:
    members: Sequence[Trained]

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        outputs = [each.trainer.predict(method, batch, each.last_step) for each in self.members]
        return {
            name: np.mean([each[name] for each in outputs], 0) if first.dtype.kind == "f" else first
            for name, first in outputs[0].items()
        }
