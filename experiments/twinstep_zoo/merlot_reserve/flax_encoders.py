"""Defines the four encoders in Flax NNX. `torch_encoders` has the same ones, in the same order."""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from twinstep import Batch
from twinstep_jax.attention import attend
from twinstep_zoo.layers.flax_ops import layer_norm
from twinstep_zoo.merlot_reserve import positions
from twinstep_zoo.merlot_reserve.settings import AUDIO_FEATURES, EPS, Backbone, Pretraining


class Attention(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.heads = s.heads
        self.qkv = nnx.Linear(s.hidden_size, 3 * s.hidden_size, rngs=rngs)
        self.attn_proj = nnx.Linear(s.hidden_size, s.hidden_size, use_bias=False, rngs=rngs)

    def __call__(self, x: Array, modulation: Array, label: Array | None) -> Array:
        q, k, v = rearrange(self.qkv(x), "b n (three h d) -> three b n h d", three=3, h=self.heads)
        q, k = q * modulation, k * modulation
        return self.attn_proj(attend(q, k, v, segments=label).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.intermediate = nnx.Linear(s.hidden_size, 4 * s.hidden_size, rngs=rngs)
        self.out = nnx.Linear(4 * s.hidden_size, s.hidden_size, use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.intermediate(x)
        return self.out(x * jax.nn.sigmoid(1.702 * x))


class Layer(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.pre_attn_ln = layer_norm(s.hidden_size, EPS, rngs=rngs)
        self.attention_layer = Attention(s, rngs)
        self.pre_mlp_ln = layer_norm(s.hidden_size, EPS, rngs=rngs)
        self.mlp_layer = Mlp(s, rngs)

    def __call__(self, x: Array, modulation: Array, label: Array | None) -> Array:
        x = x + self.attention_layer(self.pre_attn_ln(x), modulation, label)
        return x + self.mlp_layer(self.pre_mlp_ln(x))


class Transformer(nnx.Module):
    def __init__(self, s: Backbone, depth: int, rngs: nnx.Rngs) -> None:
        self.untouched = s.size_per_head - positions.CHANNELS
        self.pre_ln = layer_norm(s.hidden_size, EPS, rngs=rngs)
        self.layers = nnx.List(Layer(s, rngs) for _ in range(depth))
        self.final_ln = layer_norm(s.hidden_size, EPS, rngs=rngs)

    def encode(self, x: Array, modulation: Array, label: Array | None) -> Array:
        """Runs the layers, in which a position attends only to those with the same `label`.

        Padding attends to padding, so its softmax stays finite.
        """
        ones = jnp.ones((*modulation.shape[:-1], self.untouched))
        modulation = jnp.concatenate([modulation, ones], -1)[..., None, :]
        x = self.pre_ln(x.astype(jnp.float32))
        for layer in self.layers:
            x = layer(x, modulation, label)
        return self.final_ln(x)


class Summariser(Transformer):
    def __init__(self, s: Backbone, depth: int, rngs: nnx.Rngs) -> None:
        super().__init__(s, depth, rngs)
        self.cls = nnx.Param(jnp.zeros(s.hidden_size))
        self.cls_proj = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)

    def __call__(
        self, x: Array, modulation: np.ndarray, valid: Array | None = None
    ) -> tuple[Array, Array]:
        """Returns the summary, which is read at a prepended `cls` token, and the sequence."""
        x = jnp.concatenate([jnp.broadcast_to(self.cls[...], x[:, :1].shape), x], 1)
        label = None if valid is None else jnp.pad(valid, [(0, 0), (1, 0)], constant_values=True)
        x = self.encode(x, jnp.asarray(modulation), label)
        return self.cls_proj(x[:, 0]), x[:, 1:]


class AttentionPool(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.heads = s.heads
        self.query = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)
        self.key = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)
        self.value = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)
        self.out = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Pools (batch, block, member, width) to (batch, block, width)."""
        q, k, v = (
            rearrange(each, "b n m (h d) -> b n m h d", h=self.heads)
            for each in (self.query(x.mean(2, keepdims=True)), self.key(x), self.value(x))
        )
        # With one query, elementwise products are faster than an attention kernel.
        scores = (q * k).astype(jnp.float32).sum(-1, keepdims=True) * q.shape[-1] ** -0.5
        return self.out((jax.nn.softmax(scores, 2) * v).sum(2).reshape(*x.shape[:2], -1))


class VisionEncoder(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.ratio = s.vit_pooling_ratio
        self.embedding = nnx.Linear(3 * s.vit_patch_size**2, s.hidden_size, rngs=rngs)
        self.transformer = Summariser(s, s.vit_num_layers, rngs)
        self.seq_attnpool = AttentionPool(s, rngs)

    def __call__(self, frames: Array) -> tuple[Array, Array]:
        """Encodes patches, (frame, row, column, value), into summaries and pooled vectors."""
        _, rows, columns, _ = frames.shape
        frames = frames if jnp.issubdtype(frames.dtype, jnp.floating) else frames / 255
        x = self.embedding(jax.lax.collapse(frames, 1, 3))
        summary, x = self.transformer(x, positions.of_patches(rows, columns))
        sides = {"w": columns // self.ratio, "i": self.ratio, "j": self.ratio}
        return summary, self.seq_attnpool(rearrange(x, "b (h i w j) c -> b (h w) (i j) c", **sides))


class AudioEncoder(nnx.Module):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.patch, self.runs = s.audio_patch_size, s.audio_token_length
        # This is equivalent to a convolution whose stride equals its kernel size.
        self.embedding = nnx.Linear(self.patch * AUDIO_FEATURES, s.hidden_size, rngs=rngs)
        self.transformer = Summariser(s, s.audio_num_layers, rngs)
        self.seq_attnpool = AttentionPool(s, rngs)

    def __call__(self, clips: Array) -> tuple[Array, Array]:
        """Encodes spectrograms, (clip, frame, feature), into summaries and pooled vectors."""
        x = self.embedding(rearrange(clips, "b (n p) f -> b n (p f)", p=self.patch))
        summary, x = self.transformer(x, positions.of_audio(x.shape[1]))
        return summary, self.seq_attnpool(rearrange(x, "b (k r) c -> b k r c", k=self.runs))


class SpanEncoder(nnx.Module):
    def __init__(self, s: Pretraining, rngs: nnx.Rngs) -> None:
        self.transformer = Summariser(s, s.span_num_layers, rngs)

    def __call__(self, embedded: Array, valid: Array) -> Array:
        return self.transformer(embedded, positions.of_span(embedded.shape[1]), valid)[0]


class JointEncoder(nnx.Module):
    """Holds the joint transformer and its input encoders. `Reserve` and `Chooser` extend it."""

    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        self.no_vision = s.no_vision
        self.token_encoder = nnx.Embed(s.vocab_size, s.hidden_size, rngs=rngs)
        self.vision_encoder = VisionEncoder(s, rngs)
        self.audio_encoder = AudioEncoder(s, rngs)
        self.joint_transformer = Transformer(s, s.joint_num_layers, rngs)

    def encode(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Returns the joint encoder's outputs, the frames' summaries and the clips' summaries.

        Each is (example, row, width). In the first, an example's sequences lie end to end.
        """
        examples, sequences, length = batch["tokens"].shape
        frames, seen = self.vision_encoder(rows_of(batch["images"]))
        clips, heard = self.audio_encoder(rows_of(batch["audio_clips"]))
        seen = seen * 0 if self.no_vision else seen
        pooled = jnp.concatenate([a.reshape(examples, -1, a.shape[-1]) for a in (heard, seen)], 1)
        source = batch["source"].reshape(examples, -1)
        words = self.token_encoder(batch["tokens"].reshape(examples, -1))
        x = jnp.where(source[..., None] < 0, words, pick(pooled, source))
        x = self.joint_transformer.encode(
            x.reshape(examples * sequences, length, -1),
            rows_of(batch["modulation"]),
            rows_of(batch["label"]),
        )
        joint, frames, clips = (a.reshape(examples, -1, a.shape[-1]) for a in (x, frames, clips))
        return joint, frames, clips


def pick(rows: Array, at: Array) -> Array:
    """Gathers the rows `at`, (example, choice), from `rows`, (example, row, width).

    A negative index takes the first row.
    """
    return jnp.take_along_axis(rows, jnp.maximum(at, 0)[..., None], 1)


def rows_of(array: Array) -> Array:
    """Merges the first two axes, like torch's `flatten(0, 1)`."""
    return array.reshape(-1, *array.shape[2:])
