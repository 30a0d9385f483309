"""`eval`: each set of weights, and with several, their ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinstep import terminal
from twinstep.config.writing import training_settings
from twinstep.data.dataset import Batch, Data, Facts, Source
from twinstep.data.draws import Draws
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError, listing
from twinstep.inference.loaded import Loaded
from twinstep.runs import files
from twinstep.runs.media import save_picture, split_results
from twinstep.runs.metrics_log import jsonable
from twinstep.schedule.timeline import Plan
from twinstep.training.backend import Trainer
from twinstep.training.evaluation import Evaluation, Evaluations, Results
from twinstep.training.overview import show_metrics


def score(members: Sequence[Loaded], output: Path | None, should_stop: Callable[[], bool]) -> None:
    evaluations = [_evaluation(each, should_stop) for each in members]
    results = [
        (member.name, Evaluations(each).run(each.plan))
        for member, each in zip(members, evaluations, strict=True)
    ]
    if len(members) > 1 and (together := _ensemble(members, evaluations[0])):
        results.append(("ensemble", together))
    if not members[0].writes:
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


def _evaluation(member: Loaded, should_stop: Callable[[], bool]) -> Evaluation:
    config, definition = member.config, member.definition
    data = _in_trained_terms(as_dataset(config.dataset).open(), member.facts)
    definition.check(data.facts)
    data = replace(data, facts={**member.facts, **data.facts})
    data = definition.prepare_data(data, config.backend.name)
    return Evaluation(
        config, definition, data, member.trainer, member.world, member.plan, should_stop
    )


def _in_trained_terms(data: Data, trained: Facts) -> Data:
    """Labels follow the class map that was saved with the weights."""
    if not data.val:
        raise UsageError("The dataset has no held-out examples to evaluate.")
    if data.facts.get("channels") != trained.get("channels"):
        raise UsageError(
            f"The data has {data.facts.get('channels')} channel(s), and the model was trained "
            f"on {trained.get('channels')}."
        )
    here, known = data.facts.get("class_names"), trained.get("class_names")
    if not here or not known or here == known:
        return data
    if unknown := [name for name in here if name not in known]:
        raise UsageError(f"The model was trained without these classes: {listing(unknown)}.")
    labels = np.array([known.index(name) for name in here], np.int32)
    facts = {**data.facts, "class_names": known, "num_classes": len(known)}
    return replace(data, val=_Relabelled(data.val, labels), facts=facts)


@dataclass(frozen=True)
class _Relabelled:
    source: Source
    labels: np.ndarray

    @property
    def buckets(self) -> Any:
        return getattr(self.source, "buckets", None)

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        batch = self.source.read(indices, draws)
        return batch | {"label": self.labels[batch["label"]]}


def _ensemble(members: Sequence[Loaded], first: Evaluation) -> Results:
    def kind(member: Loaded) -> Any:
        return training_settings(member.config.model), training_settings(member.config.dataset)

    if any(kind(each) != kind(members[0]) for each in members):
        terminal.say("There is no ensemble, because the models or their datasets differ.")
        return {}
    averaged = replace(first, trainer=cast(Trainer, _Averaged(members)))
    return Evaluations(averaged).run_evaluators("ensemble", averaged)


@dataclass(frozen=True)
class _Averaged:
    members: Sequence[Loaded]

    def predict(self, method: str, batch: Batch, plan: Plan) -> Batch:
        outputs = [each.trainer.predict(method, batch, each.plan) for each in self.members]
        return {
            name: np.mean([each[name] for each in outputs], 0) if first.dtype.kind == "f" else first
            for name, first in outputs[0].items()
        }
