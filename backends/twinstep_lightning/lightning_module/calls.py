"""Calls a module's hooks, whose code knows nothing of sharded weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from twinstep.config.brought import overrides
from twinstep.errors import Unsupported
from twinstep_lightning.internals import local
from twinstep_lightning.sharding import reshard

IDLE = "_idle"
"""Names the method that does nothing. A call of it makes FSDP gather the twin's outer weights."""


class Caller:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._shards: dict[str, Any] = {}
        self.has = functools.cache(functools.partial(overrides, module))

    def connect(self, twin: Any, device: torch.device) -> None:
        self._twin, self._device = twin, device
        self._shards = {n: p for n, p in self._module.named_parameters() if isinstance(p, DTensor)}
        if self._shards:  # FSDP takes the first module that is called for the outermost.
            self._gather()
            reshard(twin)

    def __call__(self, hook: str, *arguments: Any, owner: Any = None) -> Any:
        """Calls a hook of the module, or of another `owner`.

        It sees shards, and can change them in place. If it calls a layer, weights are gathered.
        """
        method = getattr(self._module if owner is None else owner, hook)
        if not self._shards or (owner is None and not self.has(hook)):
            return method(*arguments)
        with self._gathering_on_demand(hook):
            return method(*arguments)

    @contextlib.contextmanager
    def _gathering_on_demand(self, hook: str) -> Iterator[None]:
        gathered = False

        def gather(layer: nn.Module, inputs: Any) -> None:
            nonlocal gathered
            if not gathered and any(isinstance(p, DTensor) for p in layer.parameters()):
                gathered = True
                self._gather()

        with register_module_forward_pre_hook(gather):
            yield
        if gathered:
            self.refuse_lost_changes(f"in {hook}, after it calls a layer,")
            reshard(self._twin)

    @torch.no_grad()
    def _gather(self) -> None:
        self._twin(IDLE, {"weight": torch.ones(1, device=self._device)}, {}, (), False)

    @torch.no_grad()
    def refuse_lost_changes(self, where: str) -> None:
        """Refuses a change to a gathered weight, which is only a copy."""
        for name, whole in self._module.named_parameters() if self._shards else ():
            if isinstance(whole, DTensor):
                continue
            shard = self._shards[name]
            layout = shard.device_mesh, shard.placements
            own = local(distribute_tensor(whole.detach(), *layout, src_data_rank=None))
            rounded = local(shard).to(self._twin.autocast_dtype or own.dtype)
            if not ((own == local(shard)) | (own == rounded) | own.isnan()).all():
                raise Unsupported(
                    f"Changing the sharded weight {name} {where}",
                    "Do it in on_train_batch_end, or use backend.sharding=ddp.",
                )
