"""Implements T5's encoder in torch. It runs in float32, and has no dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep_zoo.infinity.text.t5_weights import T5Shape
from twinstep_zoo.layers.torch_ops import attend, float32


class Block(nn.Module):
    def __init__(self, shape: T5Shape) -> None:
        def linear(c_in: int, c_out: int) -> nn.Linear:
            return nn.Linear(c_in, c_out, bias=False)

        super().__init__()
        self.heads, c, inner = shape.heads, shape.width, shape.heads * shape.head_size
        self.attention_norm = nn.RMSNorm(c, shape.eps)
        self.q, self.k, self.v = (linear(c, inner) for _ in range(3))
        self.o = linear(inner, c)
        self.ffn_norm = nn.RMSNorm(c, shape.eps)
        self.gate = linear(c, shape.hidden) if shape.gated else None
        self.wi, self.wo = linear(c, shape.hidden), linear(shape.hidden, c)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (each(h).unflatten(-1, (self.heads, -1)) for each in (self.q, self.k, self.v))
        x = x + self.o(attend(q, k, v, bias, scale=1.0).flatten(2))
        h = self.ffn_norm(x)
        if self.gate is None:
            return x + self.wo(F.relu(self.wi(h)))
        return x + self.wo(F.gelu(self.gate(h), approximate="tanh") * self.wi(h))


class T5Encoder(nn.Module):
    buckets: Tensor

    def __init__(self, shape: T5Shape, length: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.position_bias = nn.Embedding(shape.buckets, shape.heads)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.RMSNorm(shape.width, shape.eps)
        buckets = torch.tensor(shape.relative_buckets(length))
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Returns features as (caption, token, width), which are zero after each caption's end."""
        with torch.no_grad(), float32(tokens):
            real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
            bias = self.position_bias(self.buckets).permute(2, 0, 1)
            bias = torch.where(real[:, None, None], bias, -torch.inf).contiguous()
            x = self.embed(tokens)
            for block in self.blocks:
                x = block(x, bias)
            return self.norm(x) * real[..., None]
