"""Applies FSDP2 block by block. With one shard, which is ddp, the parameters stay whole."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from twinstep.contracts.tensors import Lazy
from twinstep.errors import UsageError, listing
from twinstep_lightning.internals import local
from twinstep_lightning.layers import synchronise_batch_norms
from twinstep_lightning.twin import blocks


def shard(twin: Any, mesh: DeviceMesh) -> Any:
    synchronise_batch_norms(twin)
    replicas, shards = mesh.shape
    if shards == 1:
        allocate(twin, torch.device(mesh.device_type))
        return twin.to(mesh.device_type)
    if scalars := [name for name, shape in twin.module_spec.parameters.items() if not shape]:
        raise UsageError(f"FSDP cannot hold {listing(scalars)}. Give each the shape (1,), not ().")
    mesh = mesh if replicas > 1 else mesh[(mesh.mesh_dim_names or ())[1]]
    for block in [*_untied(twin), twin]:
        if twin.pieces:
            twin.pieces.restore(block.parameters())
        # What is outside the blocks is needed again as soon as the backward pass starts.
        fully_shard(block, mesh=mesh, reshard_after_forward=twin.reshards and block is not twin)
    allocate(twin, torch.device(mesh.device_type))
    return twin


def _untied(twin: nn.Module) -> list[nn.Module]:
    """Returns the blocks that share no weight with another part. The rest stay with the root."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    everywhere = uses(twin)
    return [b for b in blocks(twin) if all(everywhere[key] == n for key, n in uses(b).items())]


def allocate(twin: nn.Module, device: torch.device) -> None:
    """Gives memory to parameters on the meta device, and restores the buffers `to_empty` wipes."""
    if not any(parameter.is_meta for parameter in twin.parameters()):
        return
    buffers = dict(twin.named_buffers())
    # Swapping keeps tied parameters tied, which assigning new ones would not.
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    twin.to_empty(device=device)
    torch.__future__.set_swap_module_params_on_conversion(swapping)
    for name, buffer in twin.named_buffers():
        buffer.copy_(buffers[name])


def reshard(twin: nn.Module) -> None:
    """Reshards the parameters that a forward pass without a backward pass leaves gathered."""
    for module in twin.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def fill(target: torch.Tensor, source: Lazy, like: torch.Tensor | None = None) -> None:
    """Copies this rank's rows of `source` into `target`.

    The sharding of `like`, which defaults to `target`, decides which rows those are.
    """
    like, index = target if like is None else like, []
    if isinstance(like, DTensor) and isinstance(like.placements[-1], Shard):
        mesh = like.device_mesh
        rows = -(-like.shape[0] // mesh.size(mesh.ndim - 1))
        start = min(rows * mesh.get_local_rank(mesh.ndim - 1), like.shape[0])
        index = [slice(start, start + rows)]
    if local(target).numel():
        values = source.read(index)
        values = values.astype("float32") if values.dtype.name == "bfloat16" else values
        local(target).copy_(torch.from_numpy(values))
