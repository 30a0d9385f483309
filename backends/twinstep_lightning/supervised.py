"""Trains a torch network on a loss, for `model=supervised`."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.outputs import Knobs
from twinstep.errors import UsageError
from twinstep.supervised.building import build_loss, build_network
from twinstep.supervised.objective import IGNORED, Objective
from twinstep.supervised.settings import Settings
from twinstep_lightning.adapter import Adapter

_NAMED = {
    "cross_entropy": nn.CrossEntropyLoss,
    "binary_cross_entropy": nn.BCEWithLogitsLoss,
    "mse": nn.MSELoss,
    "l1": nn.L1Loss,
    "huber": nn.HuberLoss,
}
_OVER_LABELS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)


class _Function(nn.Module):
    """Holds a function's keyword arguments as a loss module does, to handle both alike."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        partial = functools.partial(function)
        self.function, self.arguments = partial.func, partial.args
        self.names = [*partial.keywords]
        if _is_torchs(self.function) and "reduction" in inspect.signature(self.function).parameters:
            self.reduction, self.names = "mean", [*self.names, "reduction"]
        for name, value in partial.keywords.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, scores: Tensor, target: Tensor) -> Any:
        options = {name: getattr(self, name) for name in self.names}
        return self.function(*self.arguments, scores, target, **options)


def _is_torchs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.nn.")


class _Objective(Objective):
    xp = torch
    channel_axis = 1

    def __init__(self, settings: Settings, facts: Facts) -> None:
        super().__init__(settings, facts)
        loss: Any = _built(settings, facts)
        loss = loss if isinstance(loss, nn.Module) else _Function(loss)
        if any(each.requires_grad for each in loss.parameters()):
            raise UsageError(
                "model.loss has parameters, which would be neither trained nor saved. Write one "
                "module that holds the network and the loss, and name it as model._target_."
            )
        function = loss.function if isinstance(loss, _Function) else type(loss).forward
        self._loss, self._reduction = loss, None
        self._over_labels = function in [getattr(each, "forward", each) for each in _OVER_LABELS]
        self.ignore_index = getattr(loss, "ignore_index", IGNORED)
        if _is_torchs(function) and hasattr(loss, "reduction"):
            # Its own mean would be over one device's micro-batch.
            self._reduction, loss.reduction = loss.reduction, "none"
        if self._reduction not in (None, "none", "mean", "batchmean"):
            raise UsageError(
                f"model.loss.reduction={self._reduction} is not supported: a loss is a mean over "
                "the global batch. Use mean, and scale optimizer.lr if need be."
            )

    def cast(self, array: Any, to_labels: bool = False) -> Any:
        return array.long() if to_labels else array.float()

    def pick(self, scores: Any, labels: Any) -> Any:
        return scores.gather(-1, labels[..., None])[..., 0]

    def loss(self, scores: Any, target: Any) -> Any:
        if any(each.device != scores.device for each in self._loss.buffers()):
            self._loss.to(scores.device)
        with torch.autocast(scores.device.type, enabled=False):
            losses = self._loss(scores, target)
        if self._reduction == "batchmean":
            return losses.reshape(len(losses), -1).sum(1)
        if not self._over_labels or target.is_floating_point():
            return losses
        counted, weight = target != self.ignore_index, getattr(self._loss, "weight", None)
        return self.mean(losses, counted if weight is None else weight[target * counted] * counted)


def _built(settings: Settings, facts: Facts) -> Any:
    if isinstance(loss := settings.loss, str):
        return _NAMED[loss]()
    weights = {
        name: torch.tensor(loss[name], dtype=torch.float32)
        for name in ("weight", "pos_weight")
        if loss["_target_"].startswith("torch.")
        and isinstance(loss.get(name), list | tuple | int | float)
    }
    return build_loss(loss, facts, **weights)


class SupervisedAdapter(Adapter):
    def __init__(self, settings: Settings, facts: Facts) -> None:
        super().__init__(build_network(settings.network, facts, "lightning"))
        if lazy := [n for n, each in self.module.named_parameters() if nn.parameter.is_lazy(each)]:
            raise UsageError(f"model.network has a lazy layer, at {lazy[0]}. Give it its sizes.")
        self._objective = _Objective(settings, facts)

    @property
    def methods(self) -> frozenset[str]:
        return frozenset({"__call__", "predict"})

    def call(self, method: str, batch: Batch, knobs: Knobs) -> Any:
        args, kwargs, target = self._objective.selection(batch)
        return self._objective.outputs(method, self.module(*args, **kwargs), target)
