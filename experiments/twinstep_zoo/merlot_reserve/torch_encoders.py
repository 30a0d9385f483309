"""Defines the four encoders in torch. `flax_encoders` has the same ones, in the same order."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from twinstep import Batch
from twinstep_lightning.attention import attend
from twinstep_zoo.layers.torch_ops import layer_norm
from twinstep_zoo.merlot_reserve import positions, torch_positions
from twinstep_zoo.merlot_reserve.settings import AUDIO_FEATURES, EPS, Backbone, Pretraining


class Attention(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.heads = s.heads
        self.qkv = nn.Linear(s.hidden_size, 3 * s.hidden_size)
        self.attn_proj = nn.Linear(s.hidden_size, s.hidden_size, bias=False)

    def forward(self, x: Tensor, modulation: Tensor, label: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        q, k = (q * modulation).to(v.dtype), (k * modulation).to(v.dtype)
        return self.attn_proj(attend(q, k, v, segments=label).flatten(-2))


class Mlp(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.intermediate = nn.Linear(s.hidden_size, 4 * s.hidden_size)
        self.out = nn.Linear(4 * s.hidden_size, s.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.intermediate(x)
        return self.out(x * torch.sigmoid(1.702 * x))


class Layer(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.pre_attn_ln = layer_norm(s.hidden_size, EPS)
        self.attention_layer = Attention(s)
        self.pre_mlp_ln = layer_norm(s.hidden_size, EPS)
        self.mlp_layer = Mlp(s)

    def forward(self, x: Tensor, modulation: Tensor, label: Tensor | None) -> Tensor:
        x = x + self.attention_layer(self.pre_attn_ln(x), modulation, label)
        return x + self.mlp_layer(self.pre_mlp_ln(x))


class Transformer(nn.Module):
    def __init__(self, s: Backbone, depth: int) -> None:
        super().__init__()
        self.untouched = s.size_per_head - positions.CHANNELS
        self.pre_ln = layer_norm(s.hidden_size, EPS)
        self.layers = nn.ModuleList(Layer(s) for _ in range(depth))
        self.final_ln = layer_norm(s.hidden_size, EPS)

    def encode(self, x: Tensor, modulation: Tensor, label: Tensor | None) -> Tensor:
        """Runs the layers, in which a position attends only to those with the same `label`.

        Padding attends to padding, so its softmax stays finite.
        """
        modulation = F.pad(modulation, (0, self.untouched), value=1.0)[..., None, :]
        x = self.pre_ln(x.float())
        for layer in self.layers:
            x = layer(x, modulation, label)
        return self.final_ln(x)


class Summariser(Transformer):
    def __init__(self, s: Backbone, depth: int) -> None:
        super().__init__(s, depth)
        self.cls = nn.Parameter(torch.zeros(s.hidden_size))
        self.cls_proj = nn.Linear(s.hidden_size, s.hidden_size)

    def forward(
        self, x: Tensor, modulation: Tensor, valid: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the summary, which is read at a prepended `cls` token, and the sequence."""
        x = torch.cat([self.cls.expand(len(x), 1, -1), x.float()], 1)
        label = None if valid is None else F.pad(valid, (1, 0), value=True)
        x = self.encode(x, modulation, label)
        return self.cls_proj(x[:, 0]), x[:, 1:]


class AttentionPool(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.heads = s.heads
        self.query = nn.Linear(s.hidden_size, s.hidden_size)
        self.key = nn.Linear(s.hidden_size, s.hidden_size)
        self.value = nn.Linear(s.hidden_size, s.hidden_size)
        self.out = nn.Linear(s.hidden_size, s.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """Pools (batch, block, member, width) to (batch, block, width)."""
        q, k, v = (
            each.unflatten(-1, (self.heads, -1))
            for each in (self.query(x.mean(2, keepdim=True)), self.key(x), self.value(x))
        )
        # With one query, elementwise products are faster than an attention kernel.
        scores = (q * k).float().sum(-1, keepdim=True) * q.shape[-1] ** -0.5
        return self.out((scores.softmax(2) * v).sum(2).flatten(-2))


class VisionEncoder(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.ratio = s.vit_pooling_ratio
        self.embedding = nn.Linear(3 * s.vit_patch_size**2, s.hidden_size)
        self.transformer = Summariser(s, s.vit_num_layers)
        self.seq_attnpool = AttentionPool(s)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Encodes patches, (frame, row, column, value), into summaries and pooled vectors."""
        _, rows, columns, _ = frames.shape
        frames = frames if frames.is_floating_point() else frames / 255
        x = self.embedding(frames.flatten(1, 2))
        summary, x = self.transformer(x, torch_positions.of_patches(rows, columns, x.device))
        sides = {"w": columns // self.ratio, "i": self.ratio, "j": self.ratio}
        return summary, self.seq_attnpool(rearrange(x, "b (h i w j) c -> b (h w) (i j) c", **sides))


class AudioEncoder(nn.Module):
    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.patch, self.runs = s.audio_patch_size, s.audio_token_length
        # This is equivalent to a convolution whose stride equals its kernel size.
        self.embedding = nn.Linear(self.patch * AUDIO_FEATURES, s.hidden_size)
        self.transformer = Summariser(s, s.audio_num_layers)
        self.seq_attnpool = AttentionPool(s)

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Encodes spectrograms, (clip, frame, feature), into summaries and pooled vectors."""
        x = self.embedding(rearrange(clips.float(), "b (n p) f -> b n (p f)", p=self.patch))
        summary, x = self.transformer(x, torch_positions.of_audio(x.shape[1], x.device))
        return summary, self.seq_attnpool(rearrange(x, "b (k r) c -> b k r c", k=self.runs))


class SpanEncoder(nn.Module):
    def __init__(self, s: Pretraining) -> None:
        super().__init__()
        self.transformer = Summariser(s, s.span_num_layers)

    def forward(self, embedded: Tensor, valid: Tensor) -> Tensor:
        modulation = torch_positions.of_span(embedded.shape[1], embedded.device)
        return self.transformer(embedded, modulation, valid)[0]


class JointEncoder(nn.Module):
    """Holds the joint transformer and its input encoders. `Reserve` and `Chooser` extend it."""

    def __init__(self, s: Backbone) -> None:
        super().__init__()
        self.no_vision = s.no_vision
        self.token_encoder = nn.Embedding(s.vocab_size, s.hidden_size)
        self.vision_encoder = VisionEncoder(s)
        self.audio_encoder = AudioEncoder(s)
        self.joint_transformer = Transformer(s, s.joint_num_layers)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the joint encoder's outputs, the frames' summaries and the clips' summaries.

        Each is (example, row, width). In the first, an example's sequences lie end to end.
        """
        examples, sequences, length = batch["tokens"].shape
        frames, seen = self.vision_encoder(batch["images"].flatten(0, 1))
        clips, heard = self.audio_encoder(batch["audio_clips"].flatten(0, 1))
        seen = seen * 0 if self.no_vision else seen
        pooled = torch.cat(
            [each.reshape(examples, -1, each.shape[-1]) for each in (heard, seen)], 1
        )
        source = batch["source"].flatten(1)
        words = self.token_encoder(batch["tokens"].flatten(1))
        x = torch.where(source[..., None] < 0, words, pick(pooled, source))
        x = self.joint_transformer.encode(
            x.reshape(examples * sequences, length, -1),
            batch["modulation"].flatten(0, 1),
            batch["label"].flatten(0, 1),
        )
        joint, frames, clips = (a.reshape(examples, -1, a.shape[-1]) for a in (x, frames, clips))
        return joint, frames, clips


def pick(rows: Tensor, at: Tensor) -> Tensor:
    """Gathers the rows `at`, (example, choice), from `rows`, (example, row, width).

    A negative index takes the first row.
    """
    return rows.take_along_dim(at.long().clamp(min=0)[..., None], 1)
