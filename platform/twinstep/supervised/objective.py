"""Scores a network's outputs against the targets, once for both frameworks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.outputs import Outputs, Ratio
from twinstep.errors import UsageError
from twinstep.supervised.columns import Selection, as_floats, select
from twinstep.supervised.settings import Settings

IGNORED = -100
"""Marks a target that counts for nothing, as in torch and Hugging Face's datasets."""
_MANY_CLASSES = 11


class Objective(ABC):
    """Turns a batch and a network's outputs into a loss and metrics. A backend subclasses it."""

    xp: Any
    """Holds `torch` or `jax.numpy`."""
    channel_axis: int
    """Gives the framework's usual axis for channels and classes."""
    ignore_index: int = IGNORED

    def __init__(self, settings: Settings, facts: Facts) -> None:
        self.settings, self._facts = settings, facts
        self._class_axis = self.channel_axis if settings.class_axis is None else settings.class_axis

    @abstractmethod
    def cast(self, array: Any, to_labels: bool = False) -> Any:
        """Returns the array as float32, or as the integers that the framework's losses take."""

    @abstractmethod
    def pick(self, scores: Any, labels: Any) -> Any:
        """Returns each label's score, from the last axis."""

    @abstractmethod
    def loss(self, scores: Any, target: Any) -> Any:
        """Returns a `Ratio`, a value for each element, or one value for the batch."""

    def selection(self, batch: Batch) -> Selection:
        args, kwargs, target = select(batch, self.settings.input, self.settings.target)
        kwargs = {name: self._converted(each) for name, each in kwargs.items()}
        return Selection(tuple(map(self._converted, args)), kwargs, target)

    def _converted(self, column: Any) -> Any:
        wanted = self.settings.convert_pictures
        return as_floats(self.xp, column, self.channel_axis) if wanted else column

    def outputs(self, method: str, result: Any, target: Any) -> Outputs:
        """Returns the loss and the metrics or, for `predict`, the scores and what they mean."""
        scores = self.cast(_scores_in(result))
        if not hasattr(target, "shape"):
            raise UsageError("model.target should name one array, and names several.")
        task = self.settings.known_task or self._likely_task(scores, target)
        if method == "predict":
            return {task: self._with_classes_on(scores, -1) if task == "classes" else scores}
        if task == "classes":
            aligned = self._with_classes_on(scores, self.channel_axis)
            pair = aligned, self._class_target(aligned, target)
            metrics = self._accuracies(*pair)
        else:
            if (converted := self._converted(target)) is not target:
                # A mask's pixels may be 1 or 255.
                target = self.cast(converted > 0) if task == "binary" else converted
            pair = scores, self._same_shaped(scores, target)
            metrics = self._errors(*pair, task)
        # Only a known loss is sure to want them aligned. Any other gets them as they came.
        loss = self.loss(*(pair if self.settings.task_of_loss else (scores, target)))
        return {"loss": self._per_example(loss, len(scores)), **metrics}

    def _per_example(self, loss: Any, examples: int) -> Any:
        if isinstance(loss, Ratio) or getattr(loss, "shape", None) == ():
            return loss
        if tuple(getattr(loss, "shape", ()))[:1] != (examples,):
            raise UsageError(
                f"model.loss returns {getattr(loss, 'shape', type(loss))}. It should return one "
                f"value, or an array with a row for each of the {examples} examples."
            )
        return self.mean(loss)

    def mean(self, values: Any, counts: Any = None) -> Ratio:
        """Returns a mean over all elements of the global batch, however that is divided."""
        counts = self.xp.ones_like(values) if counts is None else counts
        return Ratio(*(self.cast(a).reshape(len(a), -1).sum(1) for a in (values, counts)))

    def _likely_task(self, scores: Any, target: Any) -> str:
        has_class_axis = math.prod(scores.shape) > math.prod(target.shape)
        return "classes" if _is_whole(target) and has_class_axis else "regression"

    def _with_classes_on(self, scores: Any, axis: int) -> Any:
        if not 0 < abs(own := self._class_axis) <= scores.ndim - 1 or scores.shape[own] < 2:
            raise UsageError(
                f"The network's output has shape {tuple(scores.shape)}, and needs a score for each "
                f"class on axis {own}. For a single score, use model.loss=binary_cross_entropy."
            )
        return self.xp.moveaxis(scores, own, axis)

    def _class_target(self, scores: Any, target: Any) -> Any:
        """Returns a label for each place or, if the target has them, each class's probability."""
        places = list(scores.shape)
        classes = places.pop(self.channel_axis)
        if _squeezed(target.shape) == _squeezed(places) and _is_whole(target):
            if classes < self._facts.get("num_classes", 0):
                raise UsageError(
                    f"The network scores {classes} classes, and the dataset has "
                    f"{self._facts['num_classes']}."
                )
            return self.cast(target, to_labels=True).reshape(places)
        if target.ndim == scores.ndim:
            moved = self.xp.moveaxis(target, self._class_axis, self.channel_axis)
            if moved.shape == scores.shape:
                return self.cast(moved)
        raise UsageError(
            f"The target is {target.dtype} of shape {tuple(target.shape)}, but the network scores "
            f"{classes} classes, so it should be whole numbers of shape {tuple(places)}. If the "
            "classes are on another axis, set model.class_axis. For values, use model.loss=mse."
        )

    def _same_shaped(self, scores: Any, target: Any) -> Any:
        shapes = f"The network's output has shape {tuple(scores.shape)} and the target "
        shapes += str(tuple(target.shape))
        if _squeezed(target.shape) != _squeezed(scores.shape):
            if self.settings.known_task:
                raise UsageError(f"{shapes}, but they are compared element by element.")
            return target  # The user's own loss says what the shapes mean.
        if target.shape != scores.shape and not self.settings.task_of_loss:
            raise UsageError(f"{shapes}, which model.loss may broadcast. Give both the same shape.")
        return self.cast(target).reshape(scores.shape)

    def _accuracies(self, scores: Any, target: Any) -> Outputs:
        labels = target if _is_whole(target) else target.argmax(self.channel_axis)
        scores = self.xp.moveaxis(scores, self.channel_axis, -1)
        counted = (labels >= 0) & (labels != self.ignore_index)
        metrics = {"accuracy": self.mean((scores.argmax(-1) == labels) & counted, counted)}
        if scores.shape[-1] >= _MANY_CLASSES:
            rank = (scores >= self.pick(scores, labels * counted)[..., None]).sum(-1)
            metrics["top5_accuracy"] = self.mean((rank >= 1) & (rank <= 5) & counted, counted)
        return metrics

    def _errors(self, scores: Any, target: Any, task: str) -> Outputs:
        if scores.shape != target.shape:
            return {}
        if task == "binary":
            threshold = 0.5 if self.settings.takes_probabilities else 0.0
            return {"accuracy": self.mean((scores > threshold) == (target > 0.5))}
        return {"mae": self.mean(abs(scores - target)), "mse": self.mean((scores - target) ** 2)}


def _scores_in(result: Any) -> Any:
    scores = result.get("logits") if isinstance(result, Mapping) else result
    if not hasattr(scores := getattr(scores, "logits", scores), "shape"):
        raise UsageError(
            f"model.network returns a {type(result).__name__}. It should return one array, or an "
            "object or a dictionary with `logits`."
        )
    return scores


def _is_whole(array: Any) -> bool:
    return "float" not in str(array.dtype)


def _squeezed(shape: Any) -> list[int]:
    """Leaves out the axes of size one, by which two shapes may differ and still mean the same."""
    return [shape[0], *(size for size in shape[1:] if size != 1)] if shape else []
