"""Wraps a torch module so that every call goes through `forward`, the only method FSDP hooks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.optimization import ModuleSpec
from twinstep.contracts.outputs import Knobs, reduce
from twinstep.errors import UsageError
from twinstep_lightning.adapter import Adapter
from twinstep_lightning.building import ShardedBuild
from twinstep_lightning.empty import built_without_values
from twinstep_lightning.muon import matrices
from twinstep_lightning.pretrained import networks_in

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CONTAINERS = (nn.ModuleList, nn.Sequential)


class Twin(nn.Module):
    def __init__(
        self,
        build: Callable[[], nn.Module | Adapter],
        settings: BackendConfig,
        empty: bool,
        in_pieces: bool = False,
    ) -> None:
        """Builds the module.

        With `empty`, its parameters take no memory until they are allocated. Buffers are real.
        Otherwise `in_pieces` spreads them over the ranks until the twin is sharded.
        """
        super().__init__()
        self.pieces = ShardedBuild() if in_pieces and not empty else None
        watching = self.pieces.watching if self.pieces else contextlib.nullcontext
        with watching():
            built = built_without_values(build) if empty else build()
        self.adapter = built if isinstance(built, Adapter) else Adapter(built)
        self.model = self.adapter.module
        if self.pieces:
            self.pieces.finish(self.model)
        self.autocast_dtype = _DTYPES.get(settings.precision)
        self.reshards = settings.reshard
        persistent = self.model.state_dict()
        self.module_spec = ModuleSpec(
            parameters={name: tuple(p.shape) for name, p in self.model.named_parameters()},
            statistics={
                n: tuple(b.shape) for n, b in self.model.named_buffers() if n in persistent
            },
            methods=self.adapter.methods,
            frozen=frozenset(n for n, p in self.model.named_parameters() if not p.requires_grad),
            optional=frozenset(n for n, _ in self.model.named_buffers() if n not in persistent),
            matrices=matrices(self.model),
        )
        self._mode: Collection[str] | str | None = "unset"
        self._frozen_layers: list[nn.Module] = []
        self._held: set[nn.Module] = set()
        if settings.activation_checkpointing:
            self._recompute_blocks()

    @property
    def inventory(self) -> ModuleSpec:
        """Returns `module_spec` under its name in release 1, whose zoo reads it."""
        return self.module_spec

    def forward(
        self,
        method: str,
        batch: dict[str, torch.Tensor],
        knobs: dict[str, torch.Tensor],
        active: tuple[str, ...],
        summed: bool = True,
    ) -> Any:
        weight, dtype = batch["weight"], self.autocast_dtype
        with torch.autocast(weight.device.type, dtype) if dtype else contextlib.nullcontext():
            outputs = self.adapter.call(method, batch, Knobs(knobs, active))
        return reduce(outputs, weight, mark_scalars=not self.training) if summed else outputs

    def set_mode(self, frozen: frozenset[str] | None) -> None:
        """Selects training mode, or evaluation mode if `frozen` is None.

        A layer whose statistics are in `frozen` uses them as stored, even in training.
        """
        if frozen == self._mode:
            return
        self._mode = frozen
        for layer in self._held:
            layer.training = True
        self.training = frozen is not None
        self.adapter.set_training(self.training)
        names = (name for name in self.module_spec.statistics if name in (frozen or ()))
        self._frozen_layers = [self.model.get_submodule(n.rpartition(".")[0]) for n in names]
        self._held = set()
        self.hold_frozen_layers()

    def hold_frozen_layers(self) -> None:
        """Takes layers with frozen statistics out of training mode, which a hook may have set."""
        for layer in self._frozen_layers:
            if layer.training:
                layer.training = False
                self._held.add(layer)

    def _recompute_blocks(self) -> None:
        if not (found := list(blocks(self.model))):
            raise UsageError(
                "backend.activation_checkpointing recomputes the members of an nn.ModuleList or "
                "nn.Sequential, and the model has none."
            )
        for network in networks_in(self.model):
            # A block that is computed again would add its keys and values to the cache twice.
            network.config.get_text_config(decoder=True).use_cache = False
        for block in found:
            # This patches the block in place, since a wrapper would change the parameters' names.
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def blocks(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """Yields the outermost members of an `nn.ModuleList` or `nn.Sequential` with parameters."""
    if (
        listed
        and not isinstance(module, _CONTAINERS)
        and type(module).forward is not nn.Module.forward
    ):
        if any(True for _ in module.parameters()):
            yield module
        return
    for each in module.children():
        yield from blocks(each, isinstance(module, _CONTAINERS))
