"""Evaluates the raw and the averaged weights, on every set and in every variant."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinstep.config.components import Component
from twinstep.config.evaluation import EvalSet
from twinstep.contracts.callbacks import Evaluator
from twinstep.contracts.seeding import seeded
from twinstep.contracts.step import StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.runs.media import is_medium
from twinstep.training.eval_sets import OpenSet, is_test, on_test_data
from twinstep.training.evaluation import Evaluation, held_out_pass, measure, on_set

Results = dict[str, Any]
"""Holds numbers, texts, and pictures as uint8 arrays of shape (height, width, 1 or 3), by name."""

_COUNTS = ("examples", "damaged")


class Evaluations:
    def __init__(self, evaluation: Evaluation, evaluators: bool = True, only: str = "") -> None:
        """Covers the validation split and all of `evaluation.sets`, or else `only` one of those."""
        self._template, self._has_evaluators = evaluation, evaluators
        self._every_set = [OpenSet("", evaluation.data, with_val=True), *evaluation.sets]
        self._sets = [each for each in self._every_set if not only or each.name == only]
        self._averages = [False] if evaluation.config.optimizer.ema is None else [False, True]
        self._evaluators = self._built() if evaluators else {}

    def _built(self) -> dict[str, list[Evaluator]]:
        config = self._template.config

        def build(components: Mapping[str, Component]) -> list[Evaluator]:
            with seeded(config.seed):
                return [each.build() for each in components.values()]

        def of_set(own: EvalSet) -> list[Evaluator]:
            if not own.shared_evaluators:
                return build(own.evaluators)
            # They are built anew for each set, since one may keep what it has learnt of the data.
            shared = self._template.definition.evaluators()
            return [*shared, *build(config.eval.evaluators | own.evaluators)]

        return {each.name: of_set(each.settings) for each in self._sets}

    @property
    def batch_count(self) -> int:
        return len(self._averages) * sum(
            (held_out_pass(on_set(self._template, each)).count or 0) * len(self._modes(each))
            for each in self._sets
        )

    @property
    def has_evaluators(self) -> bool:
        return any(self._evaluators.values())

    def from_test_split(self, metric: str) -> bool:
        """Says whether a metric is measured on the test split, so that it may decide nothing."""
        prefix = metric.partition("/")[0]
        template = self._template
        return is_test(prefix) or prefix in on_test_data(
            template.data, template.definition.variants
        )

    def names_in_one_batch(self, plan: StepPlan) -> set[str]:
        """Returns the names that `run` gives but for the evaluators', and changes nothing."""
        return set(self._one_batch().run(plan, lasting=False))

    def check_sets(self, plan: StepPlan) -> None:
        """Tries a batch of each set, so that a mistake shows before the first step."""
        if not self._template.sets:
            return
        found = self._one_batch().run(plan, lasting=False)
        for each in self._sets:
            if self._missing(each, found):
                Evaluations(self._template, only=each.name).run(plan, lasting=False)

    def _one_batch(self) -> "Evaluations":
        template = self._template

        def size(chosen: OpenSet) -> int:
            return held_out_pass(on_set(template, chosen)).batch_size

        main, *others = self._every_set
        config = replace(template.config, eval=replace(template.config.eval, samples=size(main)))
        sets = tuple(replace(e, settings=replace(e.settings, samples=size(e))) for e in others)
        only = self._sets[0].name
        return Evaluations(replace(template, config=config, sets=sets), False, only)

    def run_quick(self, plan: StepPlan) -> Results:
        """Evaluates the raw weights on fixed samples of both splits, and keeps only numbers."""
        config, data = self._template.config, self._template.data
        results: Results = {}
        config = replace(config, eval=replace(config.eval, samples=config.eval.quick_samples))
        sampled = replace(self._template, config=config, plan=plan, sets=())
        _, *loaders = self._groups()[0]
        beside = [replace(sampled, data=each.data) for each in loaders]
        for prefix, source in {"eval_quick": data.val, "eval_quick_train": data.train}.items():
            evaluation = replace(sampled, data=replace(data, val=source))
            results |= _prefixed(prefix, measure([evaluation, *beside], "eval", False)[0])
            results |= self.run_evaluators(prefix, evaluation)
        return {name: value for name, value in results.items() if not is_medium(value)}

    def run(self, plan: StepPlan, lasting: bool = True) -> Results:
        evaluation = replace(self._template, plan=plan)
        found: dict[str, Results] = {each.name: {} for each in self._every_set}
        for averaged in self._averages:
            with evaluation.trainer.using_ema() if averaged else contextlib.nullcontext():
                for group in self._groups():
                    for name, results in self._passes(evaluation, group, averaged, lasting):
                        found[name] |= results
        chosen = (self._chosen(each, found[each.name]) for each in self._sets)
        return {name: value for results in chosen for name, value in results.items()}

    def run_evaluators(self, prefix: str, evaluation: Evaluation, name: str = "") -> Results:
        """Calls the evaluators of the set `name`."""
        found = (evaluator(evaluation).items() for evaluator in self._evaluators.get(name, ()))
        return _prefixed(prefix, {key: value for items in found for key, value in items})

    def _groups(self) -> list[list[OpenSet]]:
        """Divides the sets into those that are measured together, as a module's loaders must be."""
        hooks = self._template.trainer.hooks
        joined = [each for each in self._every_set if hooks and each.with_val]
        apart = [[each] for each in self._sets if not (hooks and each.with_val)]
        return apart if len(apart) == len(self._sets) else [joined, *apart]

    def _passes(
        self, evaluation: Evaluation, group: Sequence[OpenSet], averaged: bool, lasting: bool
    ) -> Iterator[tuple[str, Results]]:
        members = [on_set(evaluation, each) for each in group]
        for mode in self._modes(group[0]):
            # Only validation proper may reach a module's state, or the scheduler that watches it.
            lasts = lasting and group[0].with_val and mode == "eval" and not averaged
            for each, metrics in zip(group, measure(members, mode, lasts), strict=True):
                yield each.name, _prefixed(each.prefix(averaged, _variant(mode)), metrics)
        for each, member in zip(group, members, strict=True):
            yield each.name, self.run_evaluators(each.prefix(averaged), member, each.name)

    def _modes(self, chosen: OpenSet) -> list[str]:
        template = self._template
        given = chosen.settings.variants, template.config.eval.variants
        return ["eval", *next((v for v in given if v is not None), template.definition.variants)]

    def _missing(self, chosen: OpenSet, results: Results) -> list[str]:
        prefixes = [chosen.prefix(False, _variant(mode)) for mode in self._modes(chosen)]
        asked = chosen.settings.metrics
        return [name for name in asked if not any(f"{p}/{name}" in results for p in prefixes)]

    def _chosen(self, chosen: OpenSet, results: Results) -> Results:
        """Keeps those of a set's results that its setting `metrics` asks for."""
        names = {key: key.partition("/")[2] for key in results}
        if self._has_evaluators and (missing := self._missing(chosen, results)):
            hint = suggest(missing[0], dict.fromkeys(names.values()))
            raise UsageError(f"eval.sets.{chosen.name}.metrics: {missing[0]} is no metric. {hint}")
        asked = chosen.settings.metrics
        return {k: v for k, v in results.items() if not asked or names[k] in (*asked, *_COUNTS)}


def _variant(mode: str) -> str:
    return "" if mode == "eval" else mode


def _prefixed(prefix: str, results: Mapping[str, Any]) -> Results:
    return {f"{prefix}/{name}": v if is_medium(v) else float(v) for name, v in results.items()}
