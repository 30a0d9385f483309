"""Makes Muon's update on a rank's shards, and finds the matrices of torch's layers."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from twinstep.config.kinds import derives_from
from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.muon_config import MuonConfig
from twinstep.training import muon
from twinstep_lightning.internals import Shards, local, sharded_like

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OUTPUTS_FIRST = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)
_INPUTS_FIRST = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_GPT2_LINEAR = "transformers.pytorch_utils.Conv1D"


def matrices(model: nn.Module) -> dict[str, MatrixAxes]:
    """Describes the weights of products, except those that are tied to an embedding."""
    found: dict[int, MatrixAxes] = {}
    for layer in model.modules():
        own = layer.named_parameters(recurse=False)
        for weight in (each for name, each in own if "weight" in name and each.ndim > 1):
            if isinstance(layer, _OUTPUTS_FIRST):
                found[id(weight)] = MatrixAxes.outputs_first(weight.ndim)
            elif isinstance(layer, _INPUTS_FIRST) or derives_from(type(layer), _GPT2_LINEAR):
                found[id(weight)] = MatrixAxes((1,), (0, *range(2, weight.ndim)))
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            found.pop(id(layer.weight), None)
    return {name: found[id(each)] for name, each in model.named_parameters() if id(each) in found}


def update_matrices(
    settings: MuonConfig,
    axes: MatrixAxes,
    lists: list[Shards],
    lr: float,
    weight_decay: float,
    grad_scale: Tensor,
    found_inf: Tensor,
) -> None:
    """Makes one update, or none if `found_inf`, with the arguments of torch's fused kernels.

    `lists` are the parameters, the shards of their gradients and moving averages, and the counts.
    """
    skips, finite = found_inf > 0, 1 - found_inf
    kept, share = 1 - lr * weight_decay * finite, (1 - settings.momentum) * finite
    for parameter, scaled, average, count in zip(*lists, strict=True):
        gradient = (scaled / grad_scale).masked_fill_(skips, 0)
        average.lerp_(gradient, share.to(average.dtype))
        raw = muon.direction(settings, gradient, average, count.clamp(min=1))
        change = _orthogonalised(settings, axes, parameter, raw.to(_DTYPES[settings.precision]))
        rate = lr * muon.scale(settings, axes, parameter.shape)
        local(parameter).mul_(kept).addcmul_(change, finite, value=-rate)


def _orthogonalised(
    settings: MuonConfig, axes: MatrixAxes, parameter: Tensor, shard: Tensor
) -> Tensor:
    """Orthogonalises the whole matrix, which every rank gathers, and returns this rank's rows."""
    if not isinstance(spread := sharded_like(parameter, shard), DTensor):
        return muon.orthogonalised(torch, torch.baddbmm, settings, axes, shard)
    whole = muon.orthogonalised(torch, torch.baddbmm, settings, axes, spread.full_tensor())
    layout = spread.device_mesh, spread.placements
    return local(distribute_tensor(whole, *layout, src_data_rank=None))
