"""Calls a module's hooks, whose code knows nothing of sharded weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook

from twinstep.config.kinds import overrides
from twinstep.errors import Unsupported
from twinstep_lightning.internals import local
from twinstep_lightning.lightning_module.ranks import Strategy
from twinstep_lightning.sharding import reshard

IDLE = "_idle"
"""Names the method that does nothing. A call of it makes FSDP gather the twin's outer weights."""


class Caller:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._shards: dict[str, Any] = {}
        self.has = functools.cache(functools.partial(overrides, module))

    def connect(self, twin: Any, strategy: Strategy) -> None:
        self._twin, self._strategy = twin, strategy
        self._shards = {n: p for n, p in self._module.named_parameters() if isinstance(p, DTensor)}
        if self._shards:  # FSDP takes the first module that is called for the outermost.
            self._gather()
            reshard(twin)

    def __call__(self, hook: str, *arguments: Any, owner: Any = None, **named: Any) -> Any:
        """Calls a hook of the module, or of another `owner`.

        It sees shards, and can change them in place. If it calls a layer, weights are gathered.
        """
        method = getattr(self._module if owner is None else owner, hook)
        if not self._shards or (owner is None and not self.has(hook)):
            return method(*arguments, **named)
        try:
            with self._gathering_on_demand(hook), self.assignments_in_place():
                return method(*arguments, **named)
        except RuntimeError as error:
            error.add_note(f"Under fsdp, {hook} sees sharded DTensors. `full_tensor()` joins one.")
            raise

    @contextlib.contextmanager
    def assignments_in_place(self) -> Iterator[None]:
        """Makes `weight.data = …` reach a sharded weight. torch would drop it without a word."""

        def assign(weight: DTensor, value: torch.Tensor) -> None:
            weight.detach().copy_(value.detach())

        if not self._shards or "data" in vars(DTensor):
            yield
            return
        usual: Any = torch.Tensor.data
        DTensor.data = property(usual.__get__, assign)  # type: ignore[assignment]
        try:
            yield
        finally:
            del DTensor.data

    @contextlib.contextmanager
    def _gathering_on_demand(self, hook: str) -> Iterator[None]:
        gathered = False

        def gather(layer: nn.Module, inputs: Any) -> None:
            nonlocal gathered
            if not gathered and any(isinstance(p, DTensor) for p in layer.parameters()):
                gathered = True
                self._require_all_alike(hook, gathers=True)
                self._gather()

        with register_module_forward_pre_hook(gather):
            yield
        if gathered:
            self.refuse_lost_changes(f"in {hook}, after it calls a layer,")
            reshard(self._twin)
        else:
            self._require_all_alike(hook, gathers=False)

    def _require_all_alike(self, hook: str, gathers: bool) -> None:
        if any(each is not gathers for each in self._strategy.gather(gathers)):
            raise Unsupported(
                f"Under fsdp, calling a layer in {hook} on only some ranks",
                "Call it on all, and use the result on one.",
            )

    @torch.no_grad()
    def _gather(self) -> None:
        self._twin(
            IDLE, {"weight": torch.ones(1, device=self._strategy.root_device)}, {}, (), False
        )

    @torch.no_grad()
    def refuse_lost_changes(self, where: str, only_frozen: bool = False) -> None:
        """Refuses a change to a gathered weight, which is only a copy."""
        for name, whole in self._module.named_parameters() if self._shards else ():
            if isinstance(whole, DTensor) or (only_frozen and whole.requires_grad):
                continue
            mesh, shard = self._shards[name].device_mesh, local(self._shards[name])
            first = -(-len(whole) // mesh.shape[-1]) * mesh.get_local_rank(mesh.ndim - 1)
            own = whole[first : first + len(shard)]
            rounded = shard.to(self._twin.autocast_dtype or own.dtype)
            if not ((own == shard) | (own == rounded) | own.isnan()).all():
                raise Unsupported(
                    f"Changing the sharded weight {name} {where}",
                    "Do it in on_train_batch_end, or use backend.sharding=ddp.",
                )
