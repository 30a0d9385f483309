"""Implements Infinity's transformer in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from twinstep import Batch, Knobs, Outputs
from twinstep_zoo.infinity.flax_blocks import Block, Cache, Condition, Pooling, modulated
from twinstep_zoo.infinity.flax_labels import as_bits, cross_entropies, drawn
from twinstep_zoo.infinity.metrics import by_scale
from twinstep_zoo.infinity.scales import Scales, rotation
from twinstep_zoo.infinity.settings import EPS, LEVELS, Settings
from twinstep_zoo.infinity.text.flax_t5 import T5Encoder
from twinstep_zoo.infinity.tokenizer.flax_autoencoder import Autoencoder
from twinstep_zoo.infinity.tokenizer.flax_quantiser import Canvas, tokenise
from twinstep_zoo.layers.flax_ops import float32, signed


class Transformer(nnx.Module):
    """Predicts each scale's bits from the text and the coarser scales.

    Only the blocks follow `backend.precision`. Everything else runs in float32.
    """

    def __init__(self, model: Settings, rngs: nnx.Rngs) -> None:
        def linear(c_in: int, c_out: int) -> nnx.Linear:
            return nnx.Linear(c_in, c_out, dtype=jnp.float32, rngs=rngs)

        self.settings, c, t = model, model.width, model.text_width
        self.deterministic = False
        self.tokenizer = Autoencoder(model.tokenizer, rngs)
        self.t5 = model.t5_in_step and T5Encoder(model.t5_in_step, model.text_length, rngs)
        self.cfg_uncond = nnx.Param(jnp.zeros((model.text_length, t)))
        self.text_norm = nnx.RMSNorm(t, epsilon=EPS, rngs=rngs)
        self.text_proj_for_sos = Pooling(c, t, model.pooling_heads, rngs)
        self.text_proj_for_ca = nnx.Sequential(linear(t, c), nnx.gelu, linear(c, c))
        self.shared_ada_lin = nnx.Sequential(nnx.silu, linear(c, 6 * c))
        self.pos_start = nnx.Param(jnp.zeros((1, 1, c)))
        self.word_embed, self.lvl_embed = (
            linear(model.token_bits, c),
            nnx.Embed(LEVELS, c, rngs=rngs),
        )
        self.blocks = nnx.List([Block(model, rngs) for _ in range(model.depth)])
        self.head_ada_lin = nnx.Sequential(nnx.silu, linear(c, 2 * c))
        self.head = linear(c, model.label_heads * model.label_classes)
        float32(self.text_proj_for_sos)

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        model, scales = self.settings, self.settings.scales_of(batch)
        found = self.teacher_forced(batch, knobs)
        logits, bits = found["logits"], found["bits"]
        token_loss, spread = cross_entropies(logits, bits)
        loss = token_loss.mean(1)
        if not self.deterministic:
            smoothed = token_loss + model.label_smoothing * (spread - token_loss)
            loss = (smoothed * model.token_weights(scales)).sum(1)
        right = (as_bits(logits.argmax(-1), model.token_bits) == bits).astype(jnp.float32)
        values = {
            "token_loss": token_loss,
            "bit_accuracy": right.mean(2),
            "token_accuracy": right.min(2),
        }
        return {"loss": loss} | by_scale(values, scales)

    def score(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns each example's own loss, for paired comparisons."""
        return {"loss": self(batch, knobs)["loss"]}

    def encode(self, batch: Batch, knobs: Knobs) -> Outputs:
        scales = self.settings.scales_of(batch)
        if (features := batch.get("code")) is None:
            features = jax.lax.stop_gradient(self.tokenizer.encoder(signed(batch["image"])))
        inputs, bits, code = tokenise(features, scales, self.settings.patch, batch.get("flips"))
        return {"features": features, "inputs": inputs, "bits": bits, "code": code}

    def teacher_forced(self, batch: Batch, knobs: Knobs) -> Outputs:
        encoded = self.encode(batch, knobs)
        condition = self.condition(batch["text"], batch["text_length"], batch.get("unconditional"))
        scales = self.settings.scales_of(batch)
        logits = self.masked_pass(encoded["inputs"], condition, scales, batch.get("paths"))
        return encoded | {"pooled": condition.pooled, "logits": logits}

    def condition(self, text: Array, lengths: Array, unconditional: Array | None) -> Condition:
        """Takes the text as features, or as tokens if the twin holds the text encoder."""
        if self.t5 and text.ndim == 2:
            text = self.t5(text, lengths)
        if unconditional is not None:
            text = jnp.where(unconditional[:, None, None], self.cfg_uncond[...], text)
        text = self.text_norm(text)
        pooled = self.text_proj_for_sos(text, lengths)
        modulation = self.shared_ada_lin(pooled).reshape(len(text), 1, 6, -1)
        return Condition(pooled, self.text_proj_for_ca(text), lengths, modulation)

    def masked_pass(
        self, inputs: Array, condition: Condition, scales: Scales, paths: Array | None = None
    ) -> Array:
        levels = jnp.asarray(scales.levels)
        x = jnp.concatenate([self._start(condition), self.word_embed(inputs)], 1)
        x = x + self.lvl_embed(levels)
        turns = jnp.asarray(rotation(scales, self.settings.head_size))
        for n, block in enumerate(self.blocks):
            x, _ = block(
                x, condition, turns, scales.lengths, None if paths is None else paths[:, n]
            )
        return self._logits(x, condition)

    def sample(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Samples pictures scale by scale, with cached keys and values.

        Each example takes two adjacent rows, for the conditional and the unconditional branch of
        classifier-free guidance.
        """
        model, blank = self.settings, batch["canvas"]
        scales = model.trained_scales([side * model.tokenizer.stride for side in blank.shape[1:3]])
        names = "text", "text_length", "unconditional"
        condition = self.condition(*(jax.lax.collapse(batch[name], 0, 2) for name in names))
        canvas, turns = Canvas(blank, model.patch), jnp.asarray(rotation(scales, model.head_size))
        caches: list[Cache | None] = [None] * model.depth
        x, all_logits, all_bits = self._start(condition), [], []
        for level, (grid, span) in enumerate(zip(scales.grids, scales.spans, strict=True)):
            if level:
                x = self.word_embed(canvas.tokens(grid)).repeat(2, 0)
            x = x + self.lvl_embed.embedding[level]
            for n, block in enumerate(self.blocks):
                x, caches[n] = block(x, condition, turns[:, span], cache=caches[n])
            both = self._logits(x, condition)
            guided, unguided = jnp.unstack(both.reshape(-1, 2, *both.shape[1:]), axis=1)
            guidance, temperature = model.sampling.at(level)
            all_logits.append(
                logits := (guidance * guided + (1 - guidance) * unguided) / temperature
            )
            classes = drawn(logits, batch["uniform"][:, span], model.sampling.top_p)
            all_bits.append(bits := as_bits(classes, model.token_bits))
            canvas.add(bits, grid)
        image = self.tokenizer.decoder(canvas.total).clip(-1, 1)
        bits, logits = jnp.concatenate(all_bits, 1), jnp.concatenate(all_logits, 1)
        return {"image": image, "bits": bits, "logits": logits}

    def generate(self, batch: Batch, knobs: Knobs) -> Outputs:
        return {"image": self.sample(batch, knobs)["image"]}

    def sample_beside(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns a sample for each example, with the example's own picture and weight."""
        return self.generate(batch, knobs) | {"real": batch["image"], "weight": batch["weight"]}

    def _start(self, condition: Condition) -> Array:
        return condition.pooled[:, None] + self.pos_start[...]

    def _logits(self, x: Array, condition: Condition) -> Array:
        scale, shift = jnp.split(self.head_ada_lin(condition.pooled)[:, None], 2, -1)
        logits = self.head(modulated(x, scale, shift))
        return logits.reshape(*x.shape[:2], self.settings.label_heads, -1)
