"""Implements pretraining and multiple choice in Flax NNX.

`examples.routing` describes the batch.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.nn import logsumexp

from twinstep import Batch, Knobs, Outputs
from twinstep_jax.collectives import all_gather, all_sum, own_rows
from twinstep_zoo.layers.flax_losses import contrastive, similarities
from twinstep_zoo.merlot_reserve.examples.routing import INVALID_BELOW
from twinstep_zoo.merlot_reserve.flax_encoders import JointEncoder, SpanEncoder, pick, rows_of
from twinstep_zoo.merlot_reserve.settings import (
    EPS,
    LARGEST_SCALE,
    LOSSES,
    SPAN_STREAMS,
    Backbone,
    Pretraining,
)
from twinstep_zoo.merlot_reserve.tokens import PAD

_NEVER = -1e9


class Reserve(JointEncoder):
    def __init__(self, s: Pretraining, rngs: nnx.Rngs) -> None:
        super().__init__(s, rngs)
        self.settings = s
        self.span_encoder = SpanEncoder(s, rngs)
        self.head = nnx.Linear(s.hidden_size, s.hidden_size, rngs=rngs)
        self.contrastive_scales = nnx.Param(jnp.ones(len(LOSSES)))

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        pairs, real = self.pairs(batch, knobs), batch["weight"] > 0
        spans, by_stream = self.span_loss(pairs)
        losses = {name: matching_loss(name, pairs, real) for name in LOSSES[:2]}
        losses["stuff_to_span"] = spans
        scales: Outputs = {}
        for name, scale in zip(LOSSES, self.contrastive_scales[...], strict=True):
            temperature = jnp.exp(-jnp.minimum(scale, LARGEST_SCALE))
            scales |= {f"{name}_scale": scale, f"{name}_temperature": temperature}
        streams = self.settings.span_streams(batch["text_spans"].shape[1])
        parts = {f"stuff_to_span_from_{name}": by_stream[n] for n, name in enumerate(streams)}
        return {"loss": sum(losses.values()), **losses, **parts, **scales}

    def pairs(self, batch: Batch, knobs: Knobs) -> Batch:
        """Returns the scaled vectors of the three losses, and the selected spans' metadata."""
        pairs, chosen = self.queries_and_summaries(batch), self.select(batch)

        def selected(rows: Array) -> Array:
            return rows_of(all_gather(jnp.asarray(rows)))[chosen]

        pairs["stuff_to_span/x"] = selected(pairs["stuff_to_span/x"])
        pairs["stuff_to_span/y"] = self.summarise(selected(batch["text_spans"]))
        gains = jnp.exp(jnp.minimum(self.contrastive_scales[...], LARGEST_SCALE) / 2)
        pairs = {n: unit(z) * gains[LOSSES.index(n.partition("/")[0])] for n, z in pairs.items()}
        real = jnp.broadcast_to((batch["weight"] > 0)[:, None], batch["span_score"].shape)
        counted = real & (batch["span_score"] > INVALID_BELOW) if self.clean else real
        known = {name: selected(batch[name]) for name in ("span_id", "span_stream")}
        return pairs | known | {"span_counted": selected(1.0 * counted), "span_selected": chosen}

    @property
    def clean(self) -> bool:
        return self.settings.clean_negatives

    def queries_and_summaries(self, batch: Batch) -> Batch:
        joint, frames, clips = self.encode(batch)
        hidden, clips = self.settings.hidden_clips, pick(clips, batch["clip_order"])
        return {
            "imgs_to_audio/x": self.ask(joint, batch["frame_at"]),
            "imgs_to_audio/y": frames,
            "text_to_audio/x": self.ask(joint, batch["clip_at"]),
            "text_to_audio/y": clips[:, :hidden],
            "text_to_audio/y_extra": clips[:, hidden:],
            "stuff_to_span/x": self.ask(joint, batch["span_at"]),
        }

    def ask(self, joint: Array, at: Array) -> Array:
        return self.head(pick(joint, at)).astype(jnp.float32) * (at >= 0)[..., None]

    def summarise(self, spans: Array) -> Array:
        tokens = spans.reshape(-1, spans.shape[-1])
        summaries = self.span_encoder(self.token_encoder(tokens), tokens != PAD)
        return summaries.reshape(*spans.shape[:-1], -1)

    def select(self, batch: Batch) -> Array:
        """Returns the spans that enter the loss, as indices into the global batch's spans.

        The best-scoring spans of each group of examples are shared out evenly among them.
        """
        scores = all_gather(batch["span_score"] + _NEVER * (batch["weight"] == 0)[:, None])
        (examples, spans), s = scores.shape, self.settings
        scores = scores.reshape(s.span_groups(examples), -1)
        kept = s.span_group_size * min(s.num_text_spans_to_include, spans)
        best = jnp.argsort(scores, 1, descending=True, stable=True)[:, :kept]
        firsts = scores.shape[1] * jnp.arange(len(scores))
        return own_rows((best + firsts[:, None]).reshape(examples, -1))

    def span_loss(self, pairs: Batch) -> tuple[Array, Array]:
        """Returns the span loss over the global batch, and the span loss of each stream.

        A stream's loss is averaged within each group of examples, and then over the groups.
        """
        x, y = rows_of(pairs["stuff_to_span/x"]), rows_of(pairs["stuff_to_span/y"])
        ids, counted = pairs["span_id"].ravel(), pairs["span_counted"].ravel()
        forward, backward = similarities(x, y, counted), similarities(y, x, counted)
        if self.clean:
            everyone = all_gather(ids)
            numbers = jnp.arange(len(everyone))
            duplicate = (ids[:, None] == everyone) & (own_rows(numbers)[:, None] != numbers)
            forward, backward = (jnp.where(duplicate, _NEVER, each) for each in (forward, backward))
        losses = ((logsumexp(forward, 1) + logsumexp(backward, 1)) / 2 - (x * y).sum(1)) * counted
        mean = all_sum(losses.sum()) / jnp.maximum(all_sum(counted.sum()), 1)

        streams = jnp.arange(len(SPAN_STREAMS))
        member = (pairs["span_stream"].reshape(-1, 1) == streams) * counted[:, None]
        group = self.settings.span_group_size * pairs["span_id"].shape[1]
        totals, counts = (
            all_gather(each).reshape(-1, group, len(streams)).sum(1)
            for each in (member * losses[:, None], member)
        )
        present = jnp.maximum((counts > 0).sum(0), 1) if self.clean else len(counts)
        return mean, (totals / (counts + EPS)).sum(0) / present

    def retrieve(self, batch: Batch, knobs: Knobs) -> Batch:
        """Returns unit vectors for every frame, clip and span, without selecting spans."""
        vectors = self.queries_and_summaries(batch)
        vectors["stuff_to_span/y"] = self.summarise(batch["text_spans"])
        known = {name: batch[name] for name in ("span_id", "span_stream", "span_score", "weight")}
        return {name: unit(each) for name, each in vectors.items()} | known

    def queries(self, batch: Batch, knobs: Knobs) -> Batch:
        return {"vectors": unit(self.ask(self.encode(batch)[0], batch["mask_at"]))}

    def embed(self, batch: Batch, knobs: Knobs) -> Batch:
        joint, frames, clips = self.encode(batch)
        masks = self.ask(joint, batch["mask_at"])
        return {"masks": unit(masks), "frames": unit(frames), "clips": unit(clips)}

    def labels(self, batch: Batch, knobs: Knobs) -> Batch:
        return {"vectors": unit(self.summarise(batch["text_spans"]))}


class Chooser(JointEncoder):
    def __init__(self, s: Backbone, rngs: nnx.Rngs) -> None:
        super().__init__(s, rngs)
        self.score = nnx.Linear(s.hidden_size, 1, use_bias=False, rngs=rngs)

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.choose(batch, knobs)["logits"], batch["answer"]
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, answer),
            "accuracy": 1.0 * (logits.argmax(1) == answer),
            "chance": 1 / (batch["mask_at"] >= 0).sum(1),
        }

    def choose(self, batch: Batch, knobs: Knobs) -> Batch:
        logits = self.score(pick(self.encode(batch)[0], batch["mask_at"]))[..., 0]
        return {"logits": jnp.where(batch["mask_at"] < 0, _NEVER, logits.astype(jnp.float32))}


def unit(z: Array) -> Array:
    z = z.astype(jnp.float32)
    return z * jax.lax.rsqrt(jnp.square(z).sum(-1, keepdims=True) + EPS)


def matching_loss(name: str, pairs: Batch, real: Array) -> Array:
    def rows(vectors: Array) -> tuple[Array, Array]:
        return rows_of(vectors), jnp.repeat(real, vectors.shape[1])

    (x, valid), (y, _) = rows(pairs[f"{name}/x"]), rows(pairs[f"{name}/y"])
    extra = rows(pairs[key]) if (key := f"{name}/y_extra") in pairs else ()
    return contrastive(x, y, valid, *extra).reshape(len(real), -1).mean(1)
