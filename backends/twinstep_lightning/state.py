"""Holds this rank's shards of the parameters, statistics, optimizers, loss scales and EMA."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.tensors import Lazy, Tensors, strip_prefix
from twinstep.training.grad_scaling import FIRST_SCALER
from twinstep_lightning import internals
from twinstep_lightning.internals import local, sharded_like
from twinstep_lightning.layers import BatchNorm
from twinstep_lightning.optimizers import Grouped
from twinstep_lightning.sharding import fill
from twinstep_lightning.twin import Twin


class State:
    def __init__(
        self,
        twin: Twin,
        settings: BackendConfig,
        optimization: OptimizationPlan,
        stored: Tensors,
        device: torch.device,
    ) -> None:
        self._twin, self._optimization = twin, optimization
        self.parameters = dict(twin.model.named_parameters())
        paths = {name: name.rpartition(".") for name in twin.module_spec.statistics}
        self._holders: dict[str, Any] = {
            name: (twin.model.get_submodule(layer), own) for name, (layer, _, own) in paths.items()
        }
        weights = strip_prefix("model", stored)
        for name, tensor in (self.parameters | self._statistics()).items():
            if name in weights:
                fill(tensor, weights[name])

        self.optimizers = {
            n: twin.adapter.optimizer(each, self.parameters) or Grouped(each, self.parameters)
            for n, each in optimization.updates.items()
        }
        for optimizer in self.optimizers.values():
            optimizer.load(strip_prefix("optimizer", stored))

        self._ema: dict[str, torch.Tensor] = {}
        for name, parameter in self.parameters.items():
            if optimization.ema is not None and name not in optimization.fixed:
                home = "cpu" if settings.ema_on_cpu else device
                self._ema[name] = local(parameter).detach().to(home, copy=True)
                if f"ema/{name}" in stored:
                    fill(self._ema[name], stored[f"ema/{name}"], like=parameter)
        self._ema_elsewhere = settings.ema_on_cpu and device.type != "cpu"

        self.scalers: dict[str, torch.Tensor] = {}
        for name in optimization.updates if settings.precision == "fp16" else ():
            self.scalers[name] = torch.empty(2, device=device)
            fill(self.scalers[name], stored.get(f"scaler/{name}", Lazy.of(np.array(FIRST_SCALER))))

    def _statistics(self) -> dict[str, torch.Tensor]:
        """Looks the statistics up anew on each call, because a layer may replace its buffer."""
        return {name: getattr(layer, own) for name, (layer, own) in self._holders.items()}

    def local_statistics(self, frozen: Collection[str]) -> list[torch.Tensor]:
        """Lists the statistics that a layer may update from this rank's examples alone."""
        return [
            getattr(layer, own)
            for name, (layer, own) in self._holders.items()
            if not (isinstance(layer, BatchNorm) or internals.is_batch_norm(layer))
            and name not in frozen
            and name not in self._optimization.fixed
        ]

    def copy_statistics(self) -> dict[str, torch.Tensor]:
        return {name: buffer.clone() for name, buffer in self._statistics().items()}

    @torch.no_grad()
    def revert_statistics(
        self,
        copies: dict[str, torch.Tensor],
        always: Collection[str],
        finite: torch.Tensor | None = None,
    ) -> None:
        """Restores statistics from `copies`.

        Those named in `always` are always restored. The others are restored unless `finite` is
        given and true.
        """
        # Only a CPU can look at `finite` without waiting, and so save an operation for each.
        is_fine = finite is not None and finite.is_cpu and bool(finite)
        for name, buffer in self._statistics().items():
            if name in always or finite is None:
                buffer.copy_(copies[name])
            elif not is_fine:
                torch.where(finite, buffer, copies[name], out=buffer)

    @torch.no_grad()
    def update_average(self, decay: float) -> None:
        weights = [local(self.parameters[name]) for name in self._ema]
        if self._ema_elsewhere:
            weights = [weight.cpu() for weight in weights]
        internals.lerp_each(list(self._ema.values()), weights, 1 - decay)

    @contextlib.contextmanager
    def average_swapped_in(self) -> Iterator[None]:
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    @torch.no_grad()
    def _swap_average(self) -> None:
        for name, average in self._ema.items():
            weight = local(self.parameters[name])
            spare = weight.clone()
            weight.copy_(average)
            average.copy_(spare)

    def named(self) -> dict[str, torch.Tensor]:
        model = self.parameters | self._statistics()
        state = {
            f"model/{n}": t.detach() for n, t in model.items() if n not in self._optimization.fixed
        }
        state |= {f"ema/{n}": sharded_like(self.parameters[n], t) for n, t in self._ema.items()}
        state |= {f"scaler/{name}": scaler for name, scaler in self.scalers.items()}
        for optimizer in self.optimizers.values():
            state |= {f"optimizer/{key}": tensor for key, tensor in optimizer.state().items()}
        return state
