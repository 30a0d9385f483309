"""Evaluates each set of weights for `eval`, and also their ensemble if there are several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinstep import terminal
from twinstep.config.components import locate
from twinstep.config.serialization import training_settings
from twinstep.contracts.data import Batch
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.experiment.held_out import warn_of_test_data
from twinstep.host import files
from twinstep.inference.trained import Trained
from twinstep.results.closing import show_metrics
from twinstep.runs.evaluated import record_evaluation
from twinstep.runs.folder import RunFolder
from twinstep.runs.media import save_medium, show_texts, split_results
from twinstep.runs.metrics_log import jsonable
from twinstep.training.evaluations import Evaluations, Results


def score(members: Sequence[Trained], output: Path | None) -> None:
    results = [(member.name, _results(member)) for member in members]
    if len(members) > 1 and (together := _ensemble(members)):
        results.append(("ensemble", together))
    for hooks in filter(None, (each.trainer.hooks for each in members)):
        hooks.tear_down()
    if members[0].world.rank > 0:
        return
    report = []
    for number, (name, found) in enumerate(results):
        numbers, media = split_results(found)
        terminal.say(name, style="bold")
        show_metrics(numbers)
        show_texts(media)
        if number < len(members):
            _warn_of_limits(members[number])
            _record(members[number], numbers)
        report.append({"weights": name, "metrics": jsonable(numbers)})
        for key, medium in media.items() if output else ():
            save_medium(Path(output or "", "media", str(number)), key, medium)
    if output:
        output.mkdir(parents=True, exist_ok=True)
        files.write_json(output / "results.json", report)
        terminal.say(f"Written to {terminal.pasteable(output)}")


def _results(member: Trained) -> Results:
    evaluation = member.evaluation(member.last_step)
    results = Evaluations(evaluation, only=member.set_name).run(evaluation.plan)
    return {_renamed(member, key): value for key, value in results.items()}


def _renamed(member: Trained, key: str) -> str:
    """Makes a prefix say which split and which weights were measured, as in `test_ema/loss`."""
    root, rest = key[:4], key[4:]
    if member.split != "val" and not member.set_name:
        root = member.split
    return root + "_ema" * (member.kind == "ema") + rest


def _warn_of_limits(member: Trained) -> None:
    chosen = member.chosen
    if member.split == "val":
        warn_of_test_data(member.config, chosen.data)
        return
    key = f"eval.sets.{chosen.name}.samples" if chosen.settings.samples else "eval.samples"
    samples = chosen.settings.samples or member.config.eval.samples
    if samples and not 0 < len(chosen.data.val or ()) <= samples:
        terminal.warn(f"Only {samples:,} examples were scored. For all of them, add {key}=null.")


def _record(member: Trained, numbers: Mapping[str, float]) -> None:
    """Keeps results in the run's folder, unless they are those that training logs itself."""
    if member.split == "val" or not member.member.run:
        return
    run = RunFolder(member.member.run)
    record = {
        "split": member.split,
        "step": member.weights.card.get("step"),
        "best": member.weights.card.get("best"),
        "overrides": member.member.overrides,
        "metrics": jsonable(numbers),
    }
    try:
        path = record_evaluation(run, record)
    except OSError as error:
        terminal.warn(f"The results cannot be kept in {run}: {error.strerror}. Add -o DIR.")
    else:
        terminal.say(f"Recorded in {terminal.pasteable(path)}")


def _ensemble(members: Sequence[Trained]) -> Results:
    def kind(member: Trained) -> Any:
        own = member.chosen.settings
        parts = member.config.model, own.dataset or member.config.dataset
        settings = (training_settings(each) | {"_target_": locate(each.target)} for each in parts)
        return *settings, own.split

    if any(kind(each) != kind(members[0]) for each in members):
        terminal.say("There is no ensemble, because the models or their datasets differ.")
        return {}
    first, name = members[0], members[0].set_name
    averaged = replace(first.chosen_evaluation(), trainer=cast(Trainer, _Averaged(members)))
    evaluations = Evaluations(first.evaluation(first.last_step), only=name)
    return evaluations.run_evaluators("ensemble", averaged, name)


@dataclass(frozen=True)
class _Averaged:
    members: Sequence[Trained]

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        outputs = [each.trainer.predict(method, batch, each.last_step) for each in self.members]
        return {
            name: np.mean([each[name] for each in outputs], 0) if first.dtype.kind == "f" else first
            for name, first in outputs[0].items()
        }
