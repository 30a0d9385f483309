"""Builds the optimizers of one update, from torch's fused kernels or a class of `torch.optim`."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from twinstep.contracts.optimization import Group, ParamOptions, Update
from twinstep.contracts.optimizer_config import ANCHOR
from twinstep.contracts.tensors import Tensors
from twinstep.errors import UsageError, suggest
from twinstep.training.grad_scaling import GradScaling
from twinstep_lightning import internals
from twinstep_lightning.adam_bf16 import decode, encode
from twinstep_lightning.internals import Shards, local
from twinstep_lightning.muon import update_matrices
from twinstep_lightning.sharding import fill

Parameters = Mapping[str, nn.Parameter]
Gradients = Mapping[str, torch.Tensor]
"""Holds this rank's gradient shards, for the parameters that the step trains."""

_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_WIDENED_AT_ONCE = 2**22
"""Sets about how many elements of the 16-bit moments are cast to float32 at a time.

If all were cast at once, storing them in 16 bits would save no memory.
"""


def make_optimizer(group: Group, parameters: Parameters) -> "Optimizer":
    return (Named if group.rule.backend else Fused)(group, parameters)


class Optimizer(ABC):
    @abstractmethod
    def state(self) -> dict[str, torch.Tensor]:
        """Returns the optimizer's tensors under keys such as `exp_avg/PARAMETER`."""

    @abstractmethod
    def load(self, stored: Tensors) -> None: ...

    @abstractmethod
    def step(
        self, knobs: Mapping[str, float], scaling: GradScaling, gradients: Gradients
    ) -> None: ...


class Grouped(Optimizer):
    """Gives each group of an update its own optimizer, and its share of the gradients."""

    def __init__(self, update: Update, parameters: Parameters) -> None:
        self._parts = [(each, make_optimizer(each, parameters)) for each in update.groups]

    def state(self) -> dict[str, torch.Tensor]:
        return {key: each for _, part in self._parts for key, each in part.state().items()}

    def load(self, stored: Tensors) -> None:
        for _, part in self._parts:
            part.load(stored)

    def step(self, knobs: Mapping[str, float], scaling: GradScaling, gradients: Gradients) -> None:
        for group, part in self._parts:
            if own := {name: gradients[name] for name in group.parameters if name in gradients}:
                part.step(knobs, scaling, own)


class _OfGroup(Optimizer):
    def __init__(self, group: Group, parameters: Parameters) -> None:
        self._group, self._rule = group, group.rule
        self._parameters = {name: parameters[name] for name in group.parameters}
        self._alike: dict[ParamOptions, list[str]] = defaultdict(list)
        for name, param_options in group.parameters.items():
            self._alike[param_options].append(name)

    def _rates(self, knobs: Mapping[str, float], param_options: ParamOptions) -> dict[str, Any]:
        return {
            "lr": knobs[self._group.knob("lr")] * param_options.rate,
            "weight_decay": knobs[self._group.knob("weight_decay")] * param_options.decays,
        }


class Fused(_OfGroup):
    """Runs Adam, SGD or Muon in kernels that scale gradients and skip updates without a host sync.

    The kernels are called directly, on local shards: `torch.optim` spends longer in Python than
    they take on a small model, and has no rule for sharded tensors under SGD.
    """

    def __init__(self, group: Group, parameters: Parameters) -> None:
        super().__init__(group, parameters)
        self._sgd, own = self._rule.name == "sgd", self._parameters.items()
        self._moments = {
            slot: {name: torch.zeros_like(each, dtype=_DTYPES[size]) for name, each in own}
            for slot, size in self._rule.slots.items()
            if slot != ANCHOR
        }
        anchored = ANCHOR in self._rule.slots
        self._anchors = {name: each.detach().clone() for name, each in own if anchored}
        # Each parameter has its own count, but one operation advances them all.
        device = next(iter(parameters.values())).device
        self._counts = torch.zeros(len(self._parameters), device=device)
        self._count_of = dict(zip(self._parameters, self._counts.unbind(), strict=True))
        # The kernel always corrects the bias. A huge step count turns the correction off.
        self._late_count = torch.full((), 2.0**40, device=device)
        self._trained: Collection[str] = ()
        self._advances = torch.zeros_like(self._counts)

    def _slots(self) -> dict[str, torch.Tensor]:
        slots = (
            self._moments
            | {ANCHOR: self._anchors}
            | ({} if self._sgd else {"step": self._count_of})
        )
        return {f"{slot}/{name}": t for slot, each in slots.items() for name, t in each.items()}

    def state(self) -> dict[str, torch.Tensor]:
        return {key: each if each.ndim else each.clone() for key, each in self._slots().items()}

    def load(self, stored: Tensors) -> None:
        for key, tensor in self._slots().items():
            if key in stored:
                fill(tensor, stored[key])

    @torch.no_grad()
    def step(self, knobs: Mapping[str, float], scaling: GradScaling, gradients: Gradients) -> None:
        if gradients.keys() != self._trained:
            self._trained = set(gradients)
            self._advances = self._counts.new_tensor([name in gradients for name in self._count_of])
        self._counts += self._advances * scaling.finite
        gate = {"grad_scale": scaling.factor.reciprocal(), "found_inf": (~scaling.finite).float()}
        for param_options, alike in self._alike.items():
            if names := [name for name in alike if name in gradients]:
                self._descend(names, gradients, self._rates(knobs, param_options) | gate)

    def _descend(self, names: list[str], gradients: Gradients, options: dict[str, Any]) -> None:
        rule = self._rule
        weights, slopes = [local(self._parameters[n]) for n in names], [gradients[n] for n in names]
        moments = [[local(each[name]) for name in names] for each in self._moments.values()]
        if self._anchors and options["weight_decay"]:
            self._decay_towards_anchors(names, weights, slopes, options)
            options["weight_decay"] = 0.0
        if self._sgd:
            buffers = moments[0] if moments else []
            internals.fused_sgd(weights, slopes, buffers, **options, momentum=rule.momentum)
        elif axes := self._group.parameters[names[0]].matrix:
            whole: Shards = [self._parameters[name] for name in names]
            counts = [self._count_of[name] for name in names]
            update_matrices(rule.muon, axes, [whole, slopes, *moments, counts], **options)
        else:
            options |= {"beta1": rule.betas[0], "beta2": rule.betas[1], "eps": rule.eps}
            counts = [
                self._count_of[n] if rule.bias_correction else self._late_count for n in names
            ]
            kernel = _adamw_bf16 if rule.name == "adam_bf16" else internals.fused_adamw
            kernel([weights, slopes, *moments, counts], **options)

    def _decay_towards_anchors(
        self, names: list[str], weights: Shards, slopes: Shards, options: dict[str, Any]
    ) -> None:
        """Applies weight decay towards the anchors instead of towards zero.

        Like the kernels' own decay, it is added to the gradient under SGD, and otherwise decoupled.
        """
        if self._sgd:
            targets, factor = slopes, options["grad_scale"]
        else:
            targets, factor = weights, (options["found_inf"] - 1) * options["lr"]
        for name, weight, target in zip(names, weights, targets, strict=True):
            distance = weight - local(self._anchors[name])
            target.addcmul_(distance, factor, value=options["weight_decay"])


def _adamw_bf16(lists: list[Shards], **options: Any) -> None:
    for run in _runs(lists[0]):
        weights, slopes, means, codes, counts = (each[run] for each in lists)
        old = _joined(codes)
        mean, square = _joined(means).float(), decode(old)
        wide = [_parted(each, weights) for each in (mean, square)]
        internals.fused_adamw([weights, slopes, *wide, counts], **options)
        new = torch.where(options["found_inf"] > 0, old, encode(square))
        internals.copy_each(means + codes, _parted(mean.bfloat16(), means) + _parted(new, codes))


def _runs(shards: Shards) -> Iterator[slice]:
    start = size = 0
    for end, shard in enumerate(shards, 1):
        if (size := size + shard.numel()) >= _WIDENED_AT_ONCE or end == len(shards):
            yield slice(start, end)
            start, size = end, 0


def _joined(shards: Shards) -> torch.Tensor:
    """Concatenates shards in memory order, which a channels-last weight and its moments share."""
    return torch.cat([each.as_strided([each.numel()], [1]) for each in shards])


def _parted(joined: torch.Tensor, like: Shards) -> Shards:
    parts = zip(joined.split([each.numel() for each in like]), like, strict=True)
    return [part.as_strided(each.shape, each.stride()) for part, each in parts]


class Named(_OfGroup):
    """Wraps a class of `torch.optim`.

    Such a class cannot skip an update on the device, so each step waits to learn whether the
    gradients are finite.
    """

    def __init__(self, group: Group, parameters: Parameters) -> None:
        super().__init__(group, parameters)
        rule, key, name = self._rule, group.key, self._rule.name.rpartition(".")[2]
        if not isinstance(kind := getattr(torch.optim, name, None), type):
            hint = suggest(name, dir(torch.optim))
            raise UsageError(f"{key}.name={rule.name} does not exist. {hint}")
        if rule.weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
            raise UsageError(f"{rule.name} has no weight decay. Set {key}.weight_decay=0.")
        if twice := {"lr", "weight_decay"} & set(rule.options):
            raise UsageError(f"Set {key}.{twice.pop()} itself, not in {key}.options.")
        groups = [{"params": [parameters[n] for n in names]} for names in self._alike.values()]
        try:
            self._native = kind(groups, lr=rule.lr, **rule.options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{key}.options do not fit {rule.name}: {error}") from None

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{slot}/{name}": torch.as_tensor(value)
            for name, parameter in self._parameters.items()
            for slot, value in self._native.state[parameter].items()
            if value is not None
        }

    def load(self, stored: Tensors) -> None:
        for key, tensor in stored.items():
            slot, _, name = key.partition("/")
            if (parameter := self._parameters.get(name)) is None:
                continue
            if tensor.shape == tuple(parameter.shape):
                value = torch.empty_like(parameter)
            else:
                value = torch.empty(
                    tensor.shape, device="cpu" if slot == "step" else parameter.device
                )
            fill(value, tensor)
            self._native.state[parameter][slot] = value

    def step(self, knobs: Mapping[str, float], scaling: GradScaling, gradients: Gradients) -> None:
        if scaling.finite:
            for group, param_options in zip(self._native.param_groups, self._alike, strict=True):
                group.update(self._rates(knobs, param_options))
            internals.scale_each(list(gradients.values()), scaling.factor)
            self._native.step()
