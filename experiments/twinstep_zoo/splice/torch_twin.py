"""Implements the splice models in torch.

Tensors are (batch, position, channel), except in the convolutions, where channels come first.
"""

from collections.abc import Sequence
from typing import cast

import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F

from twinstep import Batch, Knobs
from twinstep_lightning.attention import attend
from twinstep_lightning.layers import BatchNorm
from twinstep_zoo.splice.definition import (
    BN_EPS,
    GROUP,
    LN_EPS,
    SpliceCnn,
    SpliceTransformer,
    Units,
)

Tensors = dict[str, torch.Tensor]


def conv(c_in: int, c_out: int, size: int = 1, dilation: int = 1) -> nn.Conv1d:
    return nn.Conv1d(c_in, c_out, size, padding=dilation * (size // 2), dilation=dilation)


def norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=LN_EPS)


def crop(x: torch.Tensor, context: int) -> torch.Tensor:
    return x[:, context // 2 : x.shape[1] - context // 2]


def trimmed(h: torch.Tensor, margin: int) -> torch.Tensor:
    return crop(h.mT, 2 * margin).mT


def unpadded(layer: nn.Conv1d, x: torch.Tensor) -> torch.Tensor:
    """Applies a convolution only where its kernel lies wholly inside `x`."""
    row = x[:, :, None].contiguous(memory_format=torch.channels_last)  # Those kernels are 2-D.
    dilation = 1, *layer.dilation
    return F.conv2d(row, layer.weight[:, :, None], layer.bias, dilation=dilation).squeeze(2)


def flanked(
    patches: torch.Tensor, h: torch.Tensor, bounds: torch.Tensor, have: int, want: int
) -> torch.Tensor:
    """Widens the margins around `bounds` from `have` to `want` positions, which come from `h`."""
    offsets, examples = (torch.arange(*each, device=h.device) for each in ((have, want), (len(h),)))
    at = torch.cat([bounds[..., :1] - 1 - offsets.flip(0), bounds[..., 1:] + offsets], -1)
    flanks = h.mT[examples[:, None, None], at.clamp(0, h.shape[2] - 1)]
    left, right = rearrange(flanks, "b k n c -> (b k) n c").chunk(2, 1)
    return torch.cat([left, patches.mT, right], 1).mT


class Unit(nn.Module):
    def __init__(self, width: int, size: int, dilation: int, variant: str) -> None:
        super().__init__()
        self.rectifies, self.reach = variant == "port", dilation * (size - 1)
        self.norm1 = BatchNorm(width, BN_EPS[variant])
        self.conv1 = conv(width, width, size, dilation)
        self.norm2 = BatchNorm(width, BN_EPS[variant])
        self.conv2 = conv(width, width, size, dilation)

    def forward(self, h: torch.Tensor, trims: bool = False) -> torch.Tensor:
        """Applies the unit. With `trims`, it pads nothing, and loses `reach` positions a side."""
        branch = h
        for normalise, layer in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            branch = F.relu(normalise(branch))
            branch = unpadded(layer, branch) if trims else layer(branch)
        h = trimmed(h, self.reach) if trims else h
        return h + (F.relu(branch) if self.rectifies else branch)


class Trunk(nn.Module):
    channels_last = True

    def __init__(self, width: int, units: Units, variant: str) -> None:
        super().__init__()
        self.skips_from_input = variant == "port"
        self.init_conv = conv(4, width)
        self.init_skip = conv(4 if self.skips_from_input else width, width)
        self.units = nn.ModuleList([Unit(width, *unit, variant) for unit in units])
        self.skips = nn.ModuleList([conv(width, width) for _ in units[::GROUP]])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.mT.contiguous()
        h = self.init_conv(x)
        total = self.init_skip(x if self.skips_from_input else h)
        for number, unit in enumerate(self.units):
            h = unit(h)
            if self._has_skip(number):
                total = total + self.skips[number // GROUP](h)
        return total.mT

    def patched(
        self, x: torch.Tensor, patches: torch.Tensor, bounds: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the features of `x` without its context, and those of edited copies of it.

        Patch k of an example replaces the positions `bounds[k]`, which count from the end of the
        context, and may be of another length. Only its own positions' features are returned.

        No layer computes a position that cannot reach an output, and what a patch cannot have
        changed is taken from `x`. So the results are those of whole passes, at less cost.
        """
        x, patches = x.mT, patches.mT
        units = cast(Sequence[Unit], self.units)
        flank, margin = sum(unit.reach for unit in units), 0
        h, p = self.init_conv(x), self.init_conv(patches)
        total = self.init_skip(trimmed(x if self.skips_from_input else h, flank))
        patched = self.init_skip(patches if self.skips_from_input else p)
        for number, unit in enumerate(units):
            wanted = min(margin + 2 * unit.reach, flank)
            if wanted > margin:
                p = flanked(p, h, bounds + flank, margin, wanted)
            h, p = unit(h, trims=True), unit(p, trims=True)
            flank, margin = flank - unit.reach, wanted - unit.reach
            if self._has_skip(number):
                skip = self.skips[number // GROUP]
                total, patched = total + skip(trimmed(h, flank)), patched + skip(trimmed(p, margin))
        return total.mT, patched.mT

    def _has_skip(self, number: int) -> bool:
        return (number + 1) % GROUP == 0 or number + 1 == len(self.units)


class Attention(nn.Module):
    def __init__(self, settings: SpliceTransformer) -> None:
        super().__init__()
        self.heads = settings.heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(settings.width, settings.width) for _ in range(4)
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, asking: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            rearrange(each, "b n (h d) -> b n h d", h=self.heads)
            for each in (self.query(asking), self.key(z), self.value(z))
        )
        return self.out(rearrange(attend(q, k, v, dropout=self.dropout), "b n h d -> b n (h d)"))


class Block(nn.Module):
    def __init__(self, settings: SpliceTransformer, cropped: int) -> None:
        super().__init__()
        width, self.cropped = settings.width, cropped
        self.attention, self.ln1 = Attention(settings), norm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)
        self.dropout, self.ln2 = nn.Dropout(settings.dropout), norm(width)

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        asking = crop(z, self.cropped)
        z = self.ln1(asking + self.attention(asking, z))
        return self.ln2(z + self.dropout(self.mlp_out(F.gelu(self.mlp_in(z), approximate="tanh"))))


class Classifier(nn.Module):
    """Turns a subclass's `logits` into the loss and into class probabilities.

    An example has a one-hot `sequence` (window + context, 4) and one-hot `labels` (window, 3).
    """

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch, knobs: Knobs) -> Tensors:
        logits = self.logits(batch["sequence"].float())
        return {"loss": -(batch["labels"] * logits.log_softmax(-1)).sum(-1).mean(-1)}

    def classify(self, batch: Batch, knobs: Knobs) -> Tensors:
        logits = self.logits(batch["sequence"].float())
        given = {name: batch[name] for name in ("labels", "order") if name in batch}
        return {"logits": logits, "probabilities": logits.softmax(-1)} | given


class Cnn(Classifier):
    def __init__(self, settings: SpliceCnn) -> None:
        super().__init__()
        self.context = settings.context
        self.trunk = Trunk(settings.width, settings.units, settings.variant)
        self.head = conv(settings.width, 3)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(crop(self.trunk(x), self.context).mT.contiguous()).mT.float()

    def compare(self, batch: Batch, knobs: Knobs) -> Tensors:
        """Returns the probabilities along `sequence`, and along each of its `patches`."""
        x, patches = (batch[name].float() for name in ("sequence", "patches"))
        features = self.trunk.patched(
            x, rearrange(patches, "b k n c -> (b k) n c"), batch["bounds"]
        )
        reference, patched = (self.head(h.mT).mT.float().softmax(-1) for h in features)
        return {
            "reference": reference,
            "patched": rearrange(patched, "(b k) n c -> b k n c", b=len(x)),
        }


class Transformer(Classifier):
    def __init__(self, settings: SpliceTransformer, window: int) -> None:
        super().__init__()
        width, context, self.window = settings.width, settings.context, window
        self.trunk = Trunk(width, settings.units, "port") if settings.units else None
        self.token_emb = nn.Linear(width if settings.units else 4, width)
        self.pos_embedding = nn.Parameter(torch.zeros(1, window + context, width))
        self.dropout = nn.Dropout(settings.dropout)
        crops = [context if settings.perceiver else 0] + [0] * (settings.blocks - 1)
        self.blocks = nn.ModuleList([Block(settings, cropped) for cropped in crops])
        self.ln, self.head = norm(width), nn.Linear(width, 3)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        x = x if self.trunk is None else self.trunk(x)
        z = self.dropout(self.token_emb(x) + self.pos_embedding)
        for block in self.blocks:
            z = block(z)
        return self.head(self.ln(crop(z, z.shape[1] - self.window))).float()
