"""Encodes and decodes Adam's second moment, as `twinstep.training.adam_bf16` describes."""

import torch
from torch import Tensor

from twinstep.training.adam_bf16 import HALF_STEP, LARGEST, SMALLEST


def _flushed(magnitude: Tensor) -> Tensor:
    return magnitude.masked_fill_(magnitude < SMALLEST, 0)


def encode(square: Tensor) -> Tensor:
    cube = _flushed((square * square * square).clamp_(max=LARGEST))
    code = cube.bfloat16().float()
    nearer = _flushed((code - cube).abs_()) < _flushed((HALF_STEP * code - cube).abs_())
    return torch.where(nearer, code, -code).bfloat16()


def decode(code: Tensor) -> Tensor:
    code = code.float()
    return torch.where(code < 0, -HALF_STEP * code, code).pow_(1 / 3)
