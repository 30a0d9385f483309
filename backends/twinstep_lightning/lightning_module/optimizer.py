"""Runs the optimizer and the schedulers that `configure_optimizers` returns."""

import copy
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from twinstep.contracts.tensors import Tensors
from twinstep.data.collation import digest
from twinstep.errors import Unsupported, UsageError, listing, suggest
from twinstep.host import plain_data
from twinstep.training.grad_scaling import GradScaling
from twinstep_lightning import internals
from twinstep_lightning.lightning_module.refusals import several_optimizers
from twinstep_lightning.optimizers import Gradients, Optimizer, Parameters
from twinstep_lightning.sharding import fill

_FORMS = "an optimizer, a list of optimizers, two lists, or dictionaries with the key 'optimizer'"


def unpacked(returned: Any) -> tuple[Any, list[LRSchedulerConfig]]:
    """Reads any of the forms that `configure_optimizers` may return."""
    entries = list(returned) if isinstance(returned, list | tuple) else [returned]
    schedulers: list[Any] = []
    if len(entries) == 2 and isinstance(entries[0], list):
        entries, schedulers = (
            entries[0],
            entries[1] if isinstance(entries[1], list) else entries[1:],
        )
    if not entries or not all(hasattr(e, "param_groups") or _has_optimizer(e) for e in entries):
        raise UsageError(
            f"configure_optimizers returns {returned!r:.80}. It should return {_FORMS}."
        )
    if len(entries) > 1:
        raise several_optimizers(len(entries))
    found = entries[0] if isinstance(entries[0], Mapping) else {"optimizer": entries[0]}
    _warn_of_unknown(found, ("optimizer", "lr_scheduler", "monitor"))
    schedulers += [found["lr_scheduler"]] if found.get("lr_scheduler") is not None else []
    configs = [_scheduler_config(each, found.get("monitor")) for each in schedulers]
    return found["optimizer"], configs


def _has_optimizer(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "optimizer" in entry


def _warn_of_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        warnings.warn(
            f"configure_optimizers gives {listing(unknown)} where Lightning does not read it, and "
            "so neither does Twinstep.",
            stacklevel=1,
        )


def _scheduler_config(entry: Any, monitor: str | None) -> LRSchedulerConfig:
    given = dict(entry) if isinstance(entry, Mapping) else {"scheduler": entry, "monitor": monitor}
    _warn_of_unknown(given, known := [each.name for each in dataclasses.fields(LRSchedulerConfig)])
    if "scheduler" not in given or given.get("interval", "epoch") not in ("step", "epoch"):
        raise UsageError(
            "A scheduler's dictionary needs the key 'scheduler', and its 'interval' must be 'step' "
            "or 'epoch'."
        )
    given.setdefault("reduce_on_plateau", isinstance(given["scheduler"], ReduceLROnPlateau))
    if given["reduce_on_plateau"] and not given.get("monitor"):
        raise UsageError("ReduceLROnPlateau needs a 'monitor', in the scheduler's dictionary.")
    return LRSchedulerConfig(**{key: value for key, value in given.items() if key in known})


class OwnOptimizer(Optimizer):
    """Wraps the module's optimizer. As in torch, a parameter without a gradient is left alone."""

    def __init__(self, returned: Any, parameters: Parameters, step: Callable[[], None]) -> None:
        """Takes as `step` what makes the update once the gradients are final."""
        self.native, self.schedulers = unpacked(returned)
        self._parameters, self._step = dict(parameters), step
        self._names = {id(each): name for name, each in parameters.items()}
        self._held: set[str] = set()
        """Names the parameters that only the present phase keeps from learning."""
        self.rates: list[float] = []
        """Holds each group's learning rate in the latest step."""
        self._grouped()
        self._configured = digest(self._settings())

    def _settings(self) -> dict[str, list[Any]]:
        groups = zip(self.native.param_groups, self._grouped(), strict=True)
        return {
            "groups": [_plain(group | {"params": names}) for group, names in groups],
            "schedulers": [_plain(each.scheduler.state_dict()) for each in self.schedulers],
        }

    def _grouped(self) -> list[list[str]]:
        groups = [group["params"] for group in self.native.param_groups]
        if any(id(each) not in self._names for group in groups for each in group):
            raise UsageError(
                "The optimizer holds a tensor that is not one of the module's parameters. Create "
                "all layers in __init__ or setup, and the optimizer in configure_optimizers."
            )
        return [[self._names[id(each)] for each in group] for group in groups]

    def learning(self, frozen: Collection[str]) -> dict[str, nn.Parameter]:
        for name in self._held.difference(frozen):
            self._parameters[name].requires_grad_()
            self._held.remove(name)
        for name in frozen:
            if name in self._parameters and self._parameters[name].requires_grad:
                self._parameters[name].requires_grad_(False)
                self._held.add(name)
        names = (name for group in self._grouped() for name in group)
        return {n: self._parameters[n] for n in names if self._parameters[n].requires_grad}

    def step(self, knobs: Mapping[str, float], scaling: GradScaling, gradients: Gradients) -> None:
        if scaling.finite:
            if gradients:
                internals.scale_each(list(gradients.values()), scaling.factor)
            self._step()
        self.rates = [group.get("lr") or 0.0 for group in self.native.param_groups]

    def state_of(self, weight: nn.Parameter) -> list[torch.Tensor]:
        """Returns the tensors that one step would keep for a weight on the meta device."""
        trial = copy.copy(self.native)
        group = trial.param_groups[0] | {"params": [weight], "fused": None, "capturable": False}
        trial.param_groups, trial.state = [group], defaultdict(dict)
        trial.step()
        return [each for each in trial.state[weight].values() if isinstance(each, torch.Tensor)]

    def due(self, interval: str, count: int, on_plateau: bool) -> list[LRSchedulerConfig]:
        """Returns the schedulers that step after `count` batches of an epoch, or epochs."""
        return [
            each
            for each in self.schedulers
            if (each.interval, each.reduce_on_plateau) == (interval, on_plateau)
            and count % each.frequency == 0
        ]

    def _slots(self, sharded: bool) -> dict[str, Any]:
        """Returns the state that is shaped like its parameter, or else the rest of it."""
        return {
            f"{slot}/{self._names[id(parameter)]}": value
            for parameter, slots in self.native.state.items()
            if id(parameter) in self._names
            for slot, value in slots.items()
            if _is_like(value, parameter) == sharded
        }

    def state(self) -> dict[str, torch.Tensor]:
        return self._slots(sharded=True)

    def load(self, stored: Tensors) -> None:
        for key, tensor in stored.items():
            slot, _, name = key.partition("/")
            fill(value := torch.empty_like(self._parameters[name]), tensor)
            self.native.state[self._parameters[name]][slot] = value

    def host_state(self) -> dict[str, Any]:
        rest = self._slots(sharded=False)
        if odd := next((key for key, each in rest.items() if not plain_data.encoded(each)), None):
            advice = "Use backend.sharding=ddp." if isinstance(rest[odd], DTensor) else ""
            raise Unsupported(f"The state {odd} of {type(self.native).__name__}", advice)
        return self._settings() | {
            "configured": self._configured,
            "slots": rest,
            "shared": {k: _plain(v) for k, v in self.native.state.items() if isinstance(k, str)},
            "learning": [
                n for n, p in self._parameters.items() if p.requires_grad or n in self._held
            ],
        }

    def load_host_state(self, saved: dict[str, Any]) -> None:
        if len(saved["schedulers"]) != len(self.schedulers):
            raise UsageError("configure_optimizers returns other schedulers than the run's.")
        if saved["configured"] != self._configured:
            warnings.warn(
                "THE OPTIMIZER HAS CHANGED: configure_optimizers now gives other rates or "
                "schedules than before. The checkpoint's continue, as under Lightning. To train "
                "with the new ones, start another run with init_from.",
                stacklevel=1,
            )
        for config, state in zip(self.schedulers, saved["schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        for number, group in enumerate(saved["groups"]):
            group = group | {"params": [self._parameters[name] for name in group["params"]]}
            if number < len(self.native.param_groups):
                self.native.param_groups[number].update(group)
            else:  # A hook has added it.
                self.native.add_param_group(group)
        self.native.state.update(saved["shared"])
        for key, value in saved["slots"].items():
            slot, _, name = key.partition("/")
            self.native.state[self._parameters[name]][slot] = value
        learning = set(saved["learning"])
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name in learning)


def missing_monitor(config: LRSchedulerConfig, logged: Collection[str]) -> None:
    message = f"The scheduler monitors {config.monitor}, which has not been logged."
    if config.strict:
        raise UsageError(f"{message} {suggest(str(config.monitor), logged)}")
    warnings.warn(message, stacklevel=1)


def _is_like(value: Any, parameter: nn.Parameter) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and value.ndim > 0
    if not is_tensor or (value.shape, value.dtype) != (parameter.shape, parameter.dtype):
        return False
    return getattr(value, "placements", None) == getattr(parameter, "placements", None)


def _plain(value: Any) -> Any:
    """Leaves out of dictionaries what is not plain data, such as a scheduler's functions."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is not dict:
        return value
    kept = {key: _plain(each) for key, each in value.items()}
    return {key: each for key, each in kept.items() if plain_data.encoded(each)}
