"""Evaluates the raw and the averaged weights, each in the default mode and in every variant."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from twinstep.contracts.seeding import seeded
from twinstep.contracts.step import StepPlan
from twinstep.training.evaluation import Evaluation, held_out_pass

Results = dict[str, Any]
"""Holds numbers, and pictures as uint8 arrays of shape (height, width, 1 or 3), by name."""


class Evaluations:
    def __init__(self, evaluation: Evaluation, evaluators: bool = True) -> None:
        self._template = evaluation
        settings, definition = evaluation.config.eval, evaluation.definition
        self._variants = definition.variants if settings.variants is None else settings.variants
        self._weights = (
            ["eval"] if evaluation.config.optimizer.ema is None else ["eval", "eval_ema"]
        )
        self._evaluators = definition.evaluators() if evaluators else []
        with seeded(evaluation.config.seed):
            self._evaluators += [
                each.build() for each in settings.evaluators.values() if evaluators
            ]

    @property
    def batch_count(self) -> int:
        return (
            (held_out_pass(self._template).count or 0)
            * len(self._weights)
            * (1 + len(self._variants))
        )

    def from_test_split(self, metric: str) -> bool:
        """Says whether a metric is measured on the test split, so that it may decide nothing."""
        prefix = metric.partition("/")[0]
        on_val = prefix.startswith("eval") and prefix != "eval_quick_train"
        return prefix.startswith("test") or (on_val and self._template.data.val_is_test)

    def run_quick(self, plan: StepPlan) -> Results:
        """Evaluates the raw weights on fixed samples of both splits, and drops any pictures."""
        config, data = self._template.config, self._template.data
        results: Results = {}
        config = replace(config, eval=replace(config.eval, samples=config.eval.quick_samples))
        for prefix, source in {"eval_quick": data.val, "eval_quick_train": data.train}.items():
            sampled = replace(data, val=source)
            evaluation = replace(self._template, config=config, data=sampled, plan=plan)
            results |= _prefixed(prefix, evaluation.metrics("eval"))
            results |= self.run_evaluators(prefix, evaluation)
        return {name: value for name, value in results.items() if not np.ndim(value)}

    def run(self, plan: StepPlan, lasting: bool = True) -> Results:
        evaluation = replace(self._template, plan=plan)
        results: Results = {}
        for prefix in self._weights:
            averaged = prefix == "eval_ema"
            with evaluation.trainer.using_ema() if averaged else contextlib.nullcontext():
                results |= _prefixed(prefix, evaluation.metrics("eval", lasting and not averaged))
                for variant in self._variants:
                    results |= _prefixed(f"{prefix}_{variant}", evaluation.metrics(variant))
                results |= self.run_evaluators(prefix, evaluation)
        return results

    def run_evaluators(self, prefix: str, evaluation: Evaluation) -> Results:
        found = (evaluator(evaluation).items() for evaluator in self._evaluators)
        return _prefixed(prefix, {name: value for items in found for name, value in items})


def _prefixed(prefix: str, results: Mapping[str, Any]) -> Results:
    return {f"{prefix}/{name}": v if np.ndim(v) else float(v) for name, v in results.items()}
