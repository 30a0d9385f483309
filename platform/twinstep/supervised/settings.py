"""Declares the keys of `model=supervised`, and knows what the usual losses are for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from twinstep.contracts.settings import SettingError
from twinstep.errors import suggest
from twinstep.supervised.columns import Inputs, Key

NAMED_LOSSES = ("cross_entropy", "binary_cross_entropy", "mse", "l1", "huber")

_TASKS = {
    "classes": "cross_entropy CrossEntropyLoss nll_loss NLLLoss multi_margin_loss MultiMarginLoss "
    "softmax_cross_entropy safe_softmax_cross_entropy softmax_cross_entropy_with_integer_labels",
    "binary": "binary_cross_entropy BCELoss binary_cross_entropy_with_logits BCEWithLogitsLoss "
    "MultiLabelSoftMarginLoss sigmoid_binary_cross_entropy sigmoid_focal_loss",
    "regression": "mse mse_loss MSELoss l1 l1_loss L1Loss huber huber_loss HuberLoss "
    "smooth_l1_loss SmoothL1Loss l2_loss squared_error log_cosh",
}
_ON_PROBABILITIES = ("BCELoss", "binary_cross_entropy")


@dataclass(frozen=True, kw_only=True)
class Settings:
    network: dict[str, Any]
    """Names the network by its `_target_`, with its arguments."""
    loss: dict[str, Any] | str = "cross_entropy"
    """Names a usual loss, or a `_target_` that is called with the output and the target."""
    input: Inputs | None = None
    """Names the batch's entry for the network, a list of them, or a mapping from its arguments."""
    target: Key | None = None
    """Names the batch's entry that is predicted. In a tuple it is the second by default."""
    task: Literal["classes", "binary", "regression"] | None = None
    """Selects the metrics and the form of predictions. By default it follows from the loss."""
    class_axis: int | None = None
    """Gives the output's axis of classes. By default it is 1 in torch, and the last in Flax."""
    convert_pictures: bool = True
    """Gives the network uint8 pictures as floats from 0 to 1, in its framework's layout."""

    def __post_init__(self) -> None:
        if "_target_" not in self.network:
            raise SettingError("network is needed. Add model.network._target_=…")
        if isinstance(self.loss, Mapping) and "_target_" not in self.loss:
            raise SettingError("loss has settings, so it needs model.loss._target_=…")
        if isinstance(self.loss, str) and self.loss not in NAMED_LOSSES:
            raise SettingError(f"loss={self.loss} is not known. {suggest(self.loss, NAMED_LOSSES)}")
        if self.task and self.task_of_loss not in (None, self.task):
            raise SettingError(f"task={self.task}, but model.loss is for {self.task_of_loss}.")
        if self.class_axis is not None and self.known_task not in (None, "classes"):
            raise SettingError("class_axis has no effect, since the task has no axis of classes.")

    @property
    def known_task(self) -> str | None:
        """Returns the task, or None if only the shapes can tell."""
        return self.task or self.task_of_loss

    @property
    def takes_probabilities(self) -> bool:
        """Says whether the loss is torch's binary one that comes after a sigmoid."""
        return isinstance(self.loss, Mapping) and self._loss_name in _ON_PROBABILITIES

    @property
    def _loss_name(self) -> str | None:
        if isinstance(self.loss, str):
            return self.loss
        target = str(self.loss["_target_"])
        return target.rpartition(".")[2] if target.startswith(("torch.", "optax.")) else None

    @property
    def task_of_loss(self) -> str | None:
        """Returns what a named loss, or one of torch or Optax, is for. For others it is None."""
        return next((t for t, names in _TASKS.items() if self._loss_name in names.split()), None)
