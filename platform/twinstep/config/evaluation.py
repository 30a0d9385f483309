"""Defines the `eval.*` keys."""

from dataclasses import dataclass, field

from twinstep.config.components import Component
from twinstep.config.lengths import Length
from twinstep.contracts.settings import Positive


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
