"""Defines the `eval.*` keys."""

import re
from dataclasses import dataclass, field

from twinstep.config.components import Component
from twinstep.config.dataset import DatasetConfig
from twinstep.config.lengths import Length
from twinstep.contracts.settings import Positive, SettingError


@dataclass(frozen=True, kw_only=True)
class EvalSet:
    """Holds the settings of one entry of `eval.sets`."""

    split: str | None = None
    """Names the split. By default it has the set's name, or else is the `val` of `dataset`."""
    dataset: DatasetConfig | None = None
    """Names another dataset than the run's, as a `_target_`. Classes are matched by name."""
    samples: Positive | None = None
    """Limits the set to this many examples, in the place of `eval.samples`."""
    variants: tuple[str, ...] | None = None
    """Chooses the model's variants for this set, in the place of `eval.variants`."""
    evaluators: dict[str, Component] = field(default_factory=dict)
    """Adds evaluators for this set alone, each as a `_target_`."""
    shared_evaluators: bool = True
    """Also runs the model's own evaluators, and those of `eval.evaluators`."""
    metrics: tuple[str, ...] = ()
    """Lists the metrics to log, without their prefix. By default all are."""
    during_training: bool = True
    """Evaluates the set whenever the run is. With false, only `eval --split NAME` does."""

    def __post_init__(self) -> None:
        if self.dataset and self.dataset.keeps_order:
            raise SettingError("dataset.shuffle has no effect, since nothing trains on this set.")


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Length | None = None
    """Sets the interval between evaluations. There is always one at the end."""
    samples: Positive | None = None
    """Limits evaluation to this many examples, which are the first of one fixed shuffle."""
    quick_every: Length | None = None
    """Sets the interval between quick evaluations on samples of held-out and training data."""
    quick_samples: Positive = 256
    """Sets the size of those samples. They are logged as `eval_quick` and `eval_quick_train`."""
    batch_size: Positive | None = None
    """Sets the size of an evaluation batch, over all devices. By default it is one micro-batch."""
    variants: tuple[str, ...] | None = None
    """Chooses which of the model's variants to evaluate. By default all are."""
    evaluators: dict[str, Component] = field(default_factory=dict)
    """Adds your own evaluators, each as a `_target_`."""
    sets: dict[str, EvalSet] = field(default_factory=dict)
    """Adds evaluation sets by name, which are logged as `eval_NAME`."""

    def __post_init__(self) -> None:
        for name in self.sets:
            if problem := problem_with_set_name(name):
                raise SettingError(f"sets.{name} {problem} Rename the set.")


def problem_with_set_name(name: str) -> str | None:
    """Says why a name cannot be part of a metric's prefix, if it cannot."""
    if not re.fullmatch(r"[^\W_][\w-]{0,63}", name):
        return "should have a name of 1 to 64 letters, digits, _ and -."
    if (word := name.removeprefix("test_").partition("_")[0]) in ("ema", "quick"):
        return f"could not be told from the metrics of eval_{word}."
    return "has the name of the validation split." if name == "val" else None
