"""One update's torch optimizer."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.sgd import sgd

from twinstep.errors import UsageError, suggest
from twinstep.model.tensors import Tensors
from twinstep.schedule.timeline import prefixed
from twinstep.training.recipe import Treatment, Update
from twinstep.training.verdict import Verdict
from twinstep_lightning.sharding import fill, local


class Optimizer:
    def __init__(self, update: Update, parameters: Mapping[str, nn.Parameter]) -> None:
        self._update, self._rule = update, update.rule
        self._parameters = {name: parameters[name] for name in update.parameters}
        groups: dict[Treatment, list[nn.Parameter]] = defaultdict(list)
        for name, treatment in update.parameters.items():
            groups[treatment].append(parameters[name])
        self._treatments = list(groups)
        self._native: Any = self._build(
            [{"params": each} for each in groups.values()] or [{"params": []}]
        )

    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        rule = self._rule
        if rule.name == "adamw":
            return torch.optim.AdamW(groups, betas=rule.betas, eps=rule.eps, fused=True)
        if rule.name == "sgd":
            return torch.optim.SGD(groups, momentum=rule.momentum)
        kind = getattr(torch.optim, name := rule.name.rpartition(".")[2], None)
        if not isinstance(kind, type):
            raise UsageError(
                f"optimizer.name={rule.name} does not exist. {suggest(name, dir(torch.optim))}"
            )
        if rule.weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
            raise UsageError(f"{rule.name} has no weight decay. Set optimizer.weight_decay=0.")
        if twice := {"lr", "weight_decay"} & set(rule.options):
            raise UsageError(f"Set optimizer.{twice.pop()} itself, not in optimizer.options.")
        try:
            return kind(groups, lr=rule.lr, **rule.options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"optimizer.options do not fit {rule.name}: {error}") from None

    def load(self, stored: Tensors) -> None:
        """`stored` has names of the form SLOT/NAME."""
        for parameter in self._parameters.values():
            self._native.state[parameter].update(self._first_state(parameter))
        for key, tensor in stored.items():
            slot, _, name = key.partition("/")
            if (parameter := self._parameters.get(name)) is None:  # type: ignore[assignment]
                continue
            state = self._native.state[parameter]
            if slot not in state and self._rule.backend:
                whole = tensor.shape == tuple(parameter.shape)
                device = "cpu" if slot == "step" else parameter.device
                state[slot] = (
                    torch.empty_like(parameter)
                    if whole
                    else torch.empty(tensor.shape, device=device)
                )
            if slot in state:
                fill(state[slot], tensor)

    def _first_state(self, parameter: nn.Parameter) -> dict[str, torch.Tensor]:
        # Made here rather than by the first step, which may be skipped or may come after a save.
        if self._rule.name == "adamw":
            moments = {slot: torch.zeros_like(parameter) for slot in ("exp_avg", "exp_avg_sq")}
            return moments | {"step": torch.zeros((), device=parameter.device)}
        with_momentum = self._rule.name == "sgd" and self._rule.momentum
        return {"momentum_buffer": torch.zeros_like(parameter)} if with_momentum else {}

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{slot}/{name}": torch.as_tensor(value)
            for name, parameter in self._parameters.items()
            for slot, value in self._native.state[parameter].items()
            if value is not None
        }

    def step(
        self, knobs: Mapping[str, float], verdict: Verdict, trained: list[nn.Parameter]
    ) -> None:
        for group, treatment in zip(self._native.param_groups, self._treatments, strict=False):
            group["lr"] = knobs[prefixed(self._update.name, "lr")] * treatment.rate
            group["weight_decay"] = (
                knobs[prefixed(self._update.name, "weight_decay")] * treatment.decays
            )
        # The fused kernels scale the gradients and skip the update without asking the host.
        fused = {"grad_scale": 1 / verdict.factor, "found_inf": (~verdict.finite).float()}
        if self._rule.name == "adamw":
            vars(self._native).update(fused)
            self._native.step()
        elif self._rule.name == "sgd":
            self._descend(fused)
        elif verdict.finite:
            gradients = [local(each.grad) for each in trained if each.grad is not None]
            torch._foreach_mul_(gradients, verdict.factor)
            self._native.step()
        for parameter in trained:
            parameter.grad = None

    @torch.no_grad()
    def _descend(self, fused: dict[str, Any]) -> None:
        """On the local shards, because fused SGD has no rule for sharded tensors."""
        keys = "lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize"
        for group in self._native.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            buffers = [self._native.state[each].get("momentum_buffer") for each in weights]
            sgd(
                [local(each) for each in weights],
                [local(each.grad) for each in weights],
                [None if each is None else local(each) for each in buffers],
                fused=True,
                **fused,
                **{key: group[key] for key in keys},
            )
