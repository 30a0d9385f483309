"""Implements VCR and TVQA in Flax NNX. `examples` describes the batch."""

import jax
import jax.numpy as jnp
import optax
from einops import rearrange, repeat
from flax import nnx
from jax import Array

from twinstep import Batch, Knobs, Outputs
from twinstep_zoo.merlot_reserve.flax_encoders import (
    AudioEncoder,
    Transformer,
    VisionEncoder,
    pick,
    rows_of,
)
from twinstep_zoo.merlot_reserve.settings import Backbone
from twinstep_zoo.merlot_reserve.tasks.questions import TVQA_CHOICES, VCR_CHOICES


class Scorer(nnx.Module):
    """Scores each choice at the MASK that follows it."""

    def __init__(self, s: Backbone, choices: int, rngs: nnx.Rngs) -> None:
        self.no_vision, self.choices = s.no_vision, choices
        self.token_encoder = nnx.Embed(s.vocab_size, s.hidden_size, rngs=rngs)
        self.vision_encoder = VisionEncoder(s, rngs)
        self.joint_transformer = Transformer(s, s.joint_num_layers, rngs)
        # As a vector it has no weight decay, like the original's `proj`.
        self.score = nnx.Param(jnp.zeros(s.hidden_size))

    def embedded(self, batch: Batch) -> Array:
        return self.token_encoder(batch["tokens"])

    def logits(self, batch: Batch) -> Array:
        """Returns the logits, (example, group, choice)."""
        examples, sequences, _ = batch["tokens"].shape
        seen = self.vision_encoder(rows_of(batch["images"]))[1]
        seen = seen * 0 if self.no_vision else seen
        seen = repeat(seen, "(b f) n c -> b s (f n) c", b=examples, s=sequences)
        x = jnp.concatenate([self.embedded(batch), seen], 2)
        x = self.joint_transformer.encode(
            rows_of(x), rows_of(batch["modulation"]), rows_of(batch["label"])
        )
        at_mask = pick(x, batch["mask_at"].reshape(-1, 1)).astype(jnp.float32)
        return (at_mask * self.score[...]).sum(-1).reshape(examples, -1, self.choices)

    def probabilities(self, batch: Batch, knobs: Knobs) -> Batch:
        return {"probabilities": jax.nn.softmax(self.logits(batch))}


class VcrScorer(Scorer):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        super().__init__(s, VCR_CHOICES, rngs)

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.logits(batch), batch["answer"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answer)
        right = 1.0 * (logits.argmax(-1) == answer)
        return {
            "loss": losses.mean(1),
            "qa_acc": right[:, 0],
            "qar_acc": right[:, 1],
            "q2ar_acc": right.prod(1),
            "cut_prompts": batch["cut"],
        }


class TvqaScorer(Scorer):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        super().__init__(s, TVQA_CHOICES, rngs)
        self.audio_encoder = AudioEncoder(s, rngs)

    def embedded(self, batch: Batch) -> Array:
        words, at = super().embedded(batch), batch["sound_at"]
        heard = self.audio_encoder(rows_of(batch["audio_clips"]))[1]
        heard = rearrange(heard, "(b clip) k c -> b (clip k) c", b=len(at))
        heard = pick(heard, at.reshape(len(at), -1)).reshape(words.shape)
        return jnp.where(at[..., None] < 0, words, heard)

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.logits(batch), batch["answer"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answer)
        right = 1.0 * (logits.argmax(-1) == answer)
        return {
            "loss": losses.sum(1),
            "text_loss": losses[:, 0],
            "audio_loss": losses[:, 1],
            "text_acc": right[:, 0],
            "audio_acc": right[:, 1],
            "joint_acc": 1.0 * (jax.nn.softmax(logits).sum(1).argmax(-1) == answer[:, 0]),
            "cut_prompts": batch["cut"],
        }
