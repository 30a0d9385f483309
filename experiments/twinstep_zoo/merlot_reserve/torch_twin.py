"""Implements pretraining and multiple choice in torch.

`examples.routing` describes the batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep import Batch, Knobs, Outputs
from twinstep_lightning.collectives import all_gather, all_sum, own_rows
from twinstep_zoo.layers.torch_losses import contrastive, similarities
from twinstep_zoo.merlot_reserve.examples.routing import INVALID_BELOW
from twinstep_zoo.merlot_reserve.settings import (
    EPS,
    LARGEST_SCALE,
    LOSSES,
    SPAN_STREAMS,
    Backbone,
    Pretraining,
)
from twinstep_zoo.merlot_reserve.tokens import PAD
from twinstep_zoo.merlot_reserve.torch_encoders import JointEncoder, SpanEncoder, pick

_NEVER = -1e9


class Reserve(JointEncoder):
    def __init__(self, s: Pretraining) -> None:
        super().__init__(s)
        self.settings = s
        self.span_encoder = SpanEncoder(s)
        self.head = nn.Linear(s.hidden_size, s.hidden_size)
        self.contrastive_scales = nn.Parameter(torch.ones(len(LOSSES)))

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        pairs, real = self.pairs(batch, knobs), batch["weight"] > 0
        spans, by_stream = self.span_loss(pairs)
        losses = {name: matching_loss(name, pairs, real) for name in LOSSES[:2]}
        losses["stuff_to_span"] = spans
        scales: Outputs = {}
        for name, scale in zip(LOSSES, self.contrastive_scales, strict=True):
            temperature = (-scale.clamp(max=LARGEST_SCALE)).exp()
            scales |= {f"{name}_scale": scale, f"{name}_temperature": temperature}
        streams = self.settings.span_streams(batch["text_spans"].shape[1])
        parts = {f"stuff_to_span_from_{name}": by_stream[n] for n, name in enumerate(streams)}
        return {"loss": sum(losses.values()), **losses, **parts, **scales}

    def pairs(self, batch: Batch, knobs: Knobs) -> Batch:
        """Returns the scaled vectors of the three losses, and the selected spans' metadata."""
        pairs, chosen = self.queries_and_summaries(batch), self.select(batch)

        def selected(rows: Tensor) -> Tensor:
            return all_gather(rows).flatten(0, 1)[chosen]

        pairs["stuff_to_span/x"] = selected(pairs["stuff_to_span/x"])
        pairs["stuff_to_span/y"] = self.summarise(selected(batch["text_spans"]))
        gains = (self.contrastive_scales.clamp(max=LARGEST_SCALE) / 2).exp()
        pairs = {n: unit(z) * gains[LOSSES.index(n.partition("/")[0])] for n, z in pairs.items()}
        real = (batch["weight"] > 0)[:, None].expand_as(batch["span_score"])
        counted = real & (batch["span_score"] > INVALID_BELOW) if self.clean else real
        known = {name: selected(batch[name]) for name in ("span_id", "span_stream")}
        return pairs | known | {"span_counted": selected(counted.float()), "span_selected": chosen}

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

    def ask(self, joint: Tensor, at: Tensor) -> Tensor:
        return self.head(pick(joint, at)).float() * (at >= 0)[..., None]

    def summarise(self, spans: Tensor) -> Tensor:
        tokens = spans.flatten(0, -2)
        summaries = self.span_encoder(self.token_encoder(tokens), tokens != PAD)
        return summaries.unflatten(0, spans.shape[:-1])

    def select(self, batch: Batch) -> Tensor:
        """Returns the spans that enter the loss, as indices into the global batch's spans.

        The best-scoring spans of each group of examples are shared out evenly among them.
        """
        scores = all_gather(batch["span_score"] + _NEVER * (batch["weight"] == 0)[:, None])
        (examples, spans), s = scores.shape, self.settings
        scores = scores.reshape(s.span_groups(examples), -1)
        kept = s.span_group_size * min(s.num_text_spans_to_include, spans)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :kept]
        firsts = scores.shape[1] * torch.arange(len(scores), device=scores.device)
        return own_rows((best + firsts[:, None]).reshape(examples, -1))

    def span_loss(self, pairs: Batch) -> tuple[Tensor, Tensor]:
        """Returns the span loss over the global batch, and the span loss of each stream.

        A stream's loss is averaged within each group of examples, and then over the groups.
        """
        x, y = pairs["stuff_to_span/x"].flatten(0, 1), pairs["stuff_to_span/y"].flatten(0, 1)
        ids, counted = pairs["span_id"].flatten(), pairs["span_counted"].flatten()
        forward, backward = similarities(x, y, counted), similarities(y, x, counted)
        if self.clean:
            everyone = all_gather(ids)
            numbers = torch.arange(len(everyone), device=ids.device)
            duplicate = (ids[:, None] == everyone) & (own_rows(numbers)[:, None] != numbers)
            forward, backward = (
                each.masked_fill(duplicate, _NEVER) for each in (forward, backward)
            )
        losses = ((forward.logsumexp(1) + backward.logsumexp(1)) / 2 - (x * y).sum(1)) * counted
        mean = all_sum(losses.sum()) / all_sum(counted.sum()).clamp(min=1)

        streams = torch.arange(len(SPAN_STREAMS), device=ids.device)
        member = (pairs["span_stream"].reshape(-1, 1) == streams) * counted[:, None]
        group = self.settings.span_group_size * pairs["span_id"].shape[1]
        totals, counts = (
            all_gather(each).unflatten(0, (-1, group)).sum(1)
            for each in (member * losses.detach()[:, None], member)
        )
        present = (counts > 0).sum(0).clamp(min=1) if self.clean else len(counts)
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
    def __init__(self, s: Backbone) -> None:
        super().__init__(s)
        self.score = nn.Linear(s.hidden_size, 1, bias=False)

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.choose(batch, knobs)["logits"], batch["answer"].long()
        return {
            "loss": F.cross_entropy(logits, answer, reduction="none"),
            "accuracy": (logits.argmax(1) == answer).float(),
            "chance": 1 / (batch["mask_at"] >= 0).sum(1),
        }

    def choose(self, batch: Batch, knobs: Knobs) -> Batch:
        logits = self.score(pick(self.encode(batch)[0], batch["mask_at"]))[..., 0].float()
        return {"logits": logits.masked_fill(batch["mask_at"] < 0, _NEVER)}


def unit(z: Tensor) -> Tensor:
    z = z.float()
    return z * (z.square().sum(-1, keepdim=True) + EPS).rsqrt()


def matching_loss(name: str, pairs: Batch, real: Tensor) -> Tensor:
    def rows(vectors: Tensor) -> tuple[Tensor, Tensor]:
        return vectors.flatten(0, 1), real[:, None].expand(vectors.shape[:2]).flatten()

    (x, valid), (y, _) = rows(pairs[f"{name}/x"]), rows(pairs[f"{name}/y"])
    extra = rows(pairs[key]) if (key := f"{name}/y_extra") in pairs else ()
    return contrastive(x, y, valid, *extra).reshape(len(real), -1).mean(1)
