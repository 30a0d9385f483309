"""Maps tokens to codes and back, entirely in float32."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, reduce
from torch import Tensor, nn

from twinstep_lightning.collectives import all_sum
from twinstep_zoo.layers.torch_losses import per_example
from twinstep_zoo.layers.torch_ops import float32, layer_norm, self_attend, unit
from twinstep_zoo.unitok.settings import USED_ABOVE, Settings
from twinstep_zoo.unitok.torch_twin.blocks import GeGLU


class ResizingAttention(nn.Module):
    """Applies self-attention that changes the width from `c_in` to `c_out`.

    Each head has the smaller of the two widths, and the heads together have the larger. To reduce
    the width, the heads are averaged.
    """

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        wide, self.c_out = max(c_in, c_out), c_out
        self.heads = wide // min(c_in, c_out)
        self.qkv, self.proj = nn.Linear(c_in, 3 * wide, bias=False), nn.Linear(c_out, c_out)
        self.q_bias, self.v_bias = nn.Parameter(torch.zeros(wide)), nn.Parameter(torch.zeros(wide))

    def forward(self, x: Tensor) -> Tensor:
        bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        joined = self_attend(self.qkv(x) + bias, self.heads)
        return self.proj(reduce(joined, "b n (averaged c) -> b n c", "mean", c=self.c_out))


class Projection(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.norm1, self.attn = layer_norm(c_in, 1e-5), ResizingAttention(c_in, c_out)
        self.norm3, self.proj = layer_norm(c_in, 1e-5), nn.Linear(c_in, c_out)
        self.norm2, self.mlp = layer_norm(c_out, 1e-5), GeGLU(c_out)

    def forward(self, maps: Tensor) -> Tensor:
        with float32(maps):
            x = maps.flatten(1, 2).float()
            x = self.proj(self.norm3(x)) + self.attn(self.norm1(x))
            return (x + self.mlp(self.norm2(x))).unflatten(1, maps.shape[1:3])


class Quantizer(nn.Module):
    """Quantises each part of a latent with its own codebook.

    Indices are (batch, codebook, row, column).
    """

    usage: Tensor
    updates: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.books, self.codes = settings.codebooks, settings.codes
        self.commitment, chunk = settings.losses.commitment, settings.code_width // self.books
        self.codebooks = nn.Parameter(torch.zeros(self.books, self.codes, chunk))
        self.register_buffer("usage", torch.zeros(self.books, self.codes))
        self.register_buffer("updates", torch.zeros(1))

    def forward(self, latents: Tensor, indices: Tensor | None = None) -> tuple[Tensor, ...]:
        """Returns the quantised latents, their indices and the loss.

        If `indices` are given, they are used instead of the nearest codes.
        """
        chunks = unit(latents.unflatten(-1, (self.books, -1)))
        if indices is None:
            with float32(latents), torch.no_grad():
                scores = einsum(chunks, unit(self.codebooks), "b h w j d, j k d -> b j h w k")
            indices = scores.argmax(-1)
        z, rows = chunks.flatten(-2), self.look_up(indices)
        loss = self.commitment * (z - rows.detach()).square() + (z.detach() - rows).square()
        return z + (rows - z).detach(), indices, per_example(loss)

    def look_up(self, indices: Tensor) -> Tensor:
        rows = F.embedding(self._among_all(indices), unit(self.codebooks).flatten(0, 1))
        return rearrange(rows, "b j h w d -> b h w (j d)")

    @torch.no_grad()
    def track(self, indices: Tensor, weight: Tensor) -> Tensor:
        """Updates the running code frequencies, and returns the share of codes that are in use.

        Both are measured on the global batch.
        """
        votes = weight[:, None, None, None].expand(indices.shape).flatten()
        counts = weight.new_zeros(self.books * self.codes)
        counts = all_sum(counts.index_add_(0, self._among_all(indices).flatten(), votes))
        shares = F.normalize(counts.view(self.books, self.codes), p=1, dim=1)
        momentum = torch.where(self.updates < 100, 0.9, 0.99) * (self.updates > 0)
        self.usage.lerp_(shares, 1 - momentum)
        self.updates += 1
        return (shares > USED_ABOVE / self.codes).float().mean()

    def _among_all(self, indices: Tensor) -> Tensor:
        return indices + self.codes * torch.arange(self.books, device=indices.device)[:, None, None]
