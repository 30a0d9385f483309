"""Implements Infinity's transformer in torch."""

import torch
from torch import Tensor, nn

from twinstep import Batch, Knobs, Outputs
from twinstep_zoo.infinity.metrics import by_scale
from twinstep_zoo.infinity.scales import Scales
from twinstep_zoo.infinity.settings import EPS, LEVELS, Settings
from twinstep_zoo.infinity.text.torch_t5 import T5Encoder
from twinstep_zoo.infinity.tokenizer.torch_autoencoder import Autoencoder
from twinstep_zoo.infinity.tokenizer.torch_quantiser import Canvas, tokenise
from twinstep_zoo.infinity.torch_blocks import Block, Cache, Condition, Pooling, modulated
from twinstep_zoo.infinity.torch_labels import as_bits, cross_entropies, drawn
from twinstep_zoo.infinity.torch_scales import Rotations, per_token
from twinstep_zoo.layers.torch_ops import float32, signed


class Transformer(nn.Module):
    """Predicts each scale's bits from the text and the coarser scales.

    Only the blocks follow `backend.precision`. Everything else runs in float32.
    """

    def __init__(self, model: Settings) -> None:
        super().__init__()
        self.settings, c, t = model, model.width, model.text_width
        self.tokenizer = Autoencoder(model.tokenizer)
        self.t5 = model.t5_in_step and T5Encoder(model.t5_in_step, model.text_length)
        self.cfg_uncond = nn.Parameter(torch.zeros(model.text_length, t))
        self.text_norm = nn.RMSNorm(t, EPS)
        self.text_proj_for_sos = Pooling(c, t, model.pooling_heads)
        self.text_proj_for_ca = nn.Sequential(nn.Linear(t, c), nn.GELU("tanh"), nn.Linear(c, c))
        self.shared_ada_lin = nn.Sequential(nn.SiLU(), nn.Linear(c, 6 * c))
        self.pos_start = nn.Parameter(torch.zeros(1, 1, c))
        self.word_embed, self.lvl_embed = nn.Linear(model.token_bits, c), nn.Embedding(LEVELS, c)
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.depth))
        self.head_ada_lin = nn.Sequential(nn.SiLU(), nn.Linear(c, 2 * c))
        self.head = nn.Linear(c, model.label_heads * model.label_classes)
        self.rotations = Rotations(model.head_size)

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        model, scales = self.settings, self.settings.scales_of(batch)
        found = self.teacher_forced(batch, knobs)
        logits, bits = found["logits"], found["bits"]
        token_loss, spread = cross_entropies(logits, bits)
        loss = token_loss.mean(1)
        if self.training:
            smoothed = token_loss + model.label_smoothing * (spread - token_loss)
            weights = model.token_weights(scales)[[span.start for span in scales.spans]]
            loss = (smoothed * per_token(weights.tolist(), scales, loss.device)).sum(1)
        right = (as_bits(logits.argmax(-1), model.token_bits) == bits).float()
        values = {
            "token_loss": token_loss,
            "bit_accuracy": right.mean(2),
            "token_accuracy": right.amin(2),
        }
        return {"loss": loss} | by_scale({n: each.detach() for n, each in values.items()}, scales)

    def score(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns each example's own loss, for paired comparisons."""
        return {"loss": self.forward(batch, knobs)["loss"]}

    def encode(self, batch: Batch, knobs: Knobs) -> Outputs:
        scales = self.settings.scales_of(batch)
        with torch.no_grad(), float32(self.pos_start):
            if (features := batch.get("code")) is None:
                features = self.tokenizer.encoder(signed(batch["image"]))
            inputs, bits, code = tokenise(features, scales, self.settings.patch, batch.get("flips"))
        return {"features": features, "inputs": inputs, "bits": bits, "code": code}

    def teacher_forced(self, batch: Batch, knobs: Knobs) -> Outputs:
        encoded = self.encode(batch, knobs)
        condition = self.condition(batch["text"], batch["text_length"], batch.get("unconditional"))
        scales = self.settings.scales_of(batch)
        logits = self.masked_pass(encoded["inputs"], condition, scales, batch.get("paths"))
        return encoded | {"pooled": condition.pooled, "logits": logits}

    def condition(self, text: Tensor, lengths: Tensor, unconditional: Tensor | None) -> Condition:
        """Takes the text as features, or as tokens if the twin holds the text encoder."""
        if self.t5 and text.ndim == 2:
            text = self.t5(text, lengths)
        if unconditional is not None:
            text = torch.where(unconditional[:, None, None], self.cfg_uncond, text)
        with float32(text):
            text = self.text_norm(text)
            pooled = self.text_proj_for_sos(text, lengths)
            modulation = self.shared_ada_lin(pooled).reshape(len(text), 1, 6, -1)
            return Condition(pooled, self.text_proj_for_ca(text), lengths, modulation)

    def masked_pass(
        self, inputs: Tensor, condition: Condition, scales: Scales, paths: Tensor | None = None
    ) -> Tensor:
        levels = per_token(range(scales.count), scales, inputs.device)
        x = torch.cat([self._start(condition), self._embedded(inputs)], 1) + self.lvl_embed(levels)
        turns = self.rotations.of(scales)
        for n, block in enumerate(self.blocks):
            x, _ = block(
                x, condition, turns, scales.lengths, None if paths is None else paths[:, n]
            )
        return self._logits(x, condition)

    @torch.no_grad()
    def sample(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Samples pictures scale by scale, with cached keys and values.

        Each example takes two adjacent rows, for the conditional and the unconditional branch of
        classifier-free guidance.
        """
        model, blank = self.settings, batch["canvas"]
        scales = model.trained_scales([side * model.tokenizer.stride for side in blank.shape[1:3]])
        names = "text", "text_length", "unconditional"
        condition = self.condition(*(batch[name].flatten(0, 1) for name in names))
        canvas, turns = Canvas(blank, model.patch), self.rotations.of(scales)
        caches: list[Cache | None] = [None] * model.depth
        x, all_logits, all_bits = self._start(condition), [], []
        for level, (grid, span) in enumerate(zip(scales.grids, scales.spans, strict=True)):
            if level:
                with float32(x):
                    x = self._embedded(canvas.tokens(grid)).repeat_interleave(2, 0)
            x = x + self.lvl_embed.weight[level]
            for n, block in enumerate(self.blocks):
                x, caches[n] = block(x, condition, turns[:, span], cache=caches[n])
            guided, unguided = self._logits(x, condition).unflatten(0, (-1, 2)).unbind(1)
            guidance, temperature = model.sampling.at(level)
            all_logits.append(
                logits := (guidance * guided + (1 - guidance) * unguided) / temperature
            )
            classes = drawn(logits, batch["uniform"][:, span], model.sampling.top_p)
            all_bits.append(bits := as_bits(classes, model.token_bits))
            with float32(x):
                canvas.add(bits, grid)
        with float32(x):
            image = self.tokenizer.decoder(canvas.total).clamp(-1, 1)
        return {"image": image, "bits": torch.cat(all_bits, 1), "logits": torch.cat(all_logits, 1)}

    def generate(self, batch: Batch, knobs: Knobs) -> Outputs:
        return {"image": self.sample(batch, knobs)["image"]}

    def sample_beside(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns a sample for each example, with the example's own picture and weight."""
        return self.generate(batch, knobs) | {"real": batch["image"], "weight": batch["weight"]}

    def _start(self, condition: Condition) -> Tensor:
        return condition.pooled[:, None] + self.pos_start

    def _embedded(self, inputs: Tensor) -> Tensor:
        with float32(inputs):
            return self.word_embed(inputs)

    def _logits(self, x: Tensor, condition: Condition) -> Tensor:
        with float32(x):
            scale, shift = self.head_ada_lin(condition.pooled)[:, None].chunk(2, -1)
            logits = self.head(modulated(x, scale, shift))
        return logits.unflatten(-1, (self.settings.label_heads, -1))
