"""Implements VCR and TVQA in torch. `examples` describes the batch."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from twinstep import Batch, Knobs, Outputs
from twinstep_zoo.merlot_reserve.settings import Backbone
from twinstep_zoo.merlot_reserve.tasks.questions import TVQA_CHOICES, VCR_CHOICES
from twinstep_zoo.merlot_reserve.torch_encoders import (
    AudioEncoder,
    Transformer,
    VisionEncoder,
    pick,
)


class Scorer(nn.Module):
    """Scores each choice at the MASK that follows it."""

    def __init__(self, s: Backbone, choices: int) -> None:
        super().__init__()
        self.no_vision, self.choices = s.no_vision, choices
        self.token_encoder = nn.Embedding(s.vocab_size, s.hidden_size)
        self.vision_encoder = VisionEncoder(s)
        self.joint_transformer = Transformer(s, s.joint_num_layers)
        # As a vector it has no weight decay, like the original's `proj`.
        self.score = nn.Parameter(torch.zeros(s.hidden_size))

    def embedded(self, batch: Batch) -> Tensor:
        return self.token_encoder(batch["tokens"])

    def logits(self, batch: Batch) -> Tensor:
        """Returns the logits, (example, group, choice)."""
        examples, sequences, _ = batch["tokens"].shape
        seen = self.vision_encoder(batch["images"].flatten(0, 1))[1]
        seen = seen * 0 if self.no_vision else seen
        seen = repeat(seen, "(b f) n c -> b s (f n) c", b=examples, s=sequences)
        x = torch.cat([self.embedded(batch), seen], 2)
        x = self.joint_transformer.encode(
            x.flatten(0, 1), batch["modulation"].flatten(0, 1), batch["label"].flatten(0, 1)
        )
        at_mask = pick(x, batch["mask_at"].reshape(-1, 1)).float()
        return (at_mask * self.score).sum(-1).reshape(examples, -1, self.choices)

    def probabilities(self, batch: Batch, knobs: Knobs) -> Batch:
        return {"probabilities": self.logits(batch).softmax(-1)}


class VcrScorer(Scorer):
    def __init__(self, s: Backbone) -> None:
        super().__init__(s, VCR_CHOICES)

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.logits(batch), batch["answer"].long()
        losses = F.cross_entropy(logits.mT, answer, reduction="none")
        right = (logits.argmax(-1) == answer).float()
        return {
            "loss": losses.mean(1),
            "qa_acc": right[:, 0],
            "qar_acc": right[:, 1],
            "q2ar_acc": right.prod(1),
            "cut_prompts": batch["cut"],
        }


class TvqaScorer(Scorer):
    def __init__(self, s: Backbone) -> None:
        super().__init__(s, TVQA_CHOICES)
        self.audio_encoder = AudioEncoder(s)

    def embedded(self, batch: Batch) -> Tensor:
        words, at = super().embedded(batch), batch["sound_at"]
        heard = self.audio_encoder(batch["audio_clips"].flatten(0, 1))[1]
        heard = rearrange(heard, "(b clip) k c -> b (clip k) c", b=len(at))
        heard = pick(heard, at.flatten(1)).reshape(words.shape)
        return torch.where(at[..., None] < 0, words, heard)

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        logits, answer = self.logits(batch), batch["answer"].long()
        losses = F.cross_entropy(logits.mT, answer, reduction="none")
        right = (logits.argmax(-1) == answer).float()
        return {
            "loss": losses.sum(1),
            "text_loss": losses[:, 0],
            "audio_loss": losses[:, 1],
            "text_acc": right[:, 0],
            "audio_acc": right[:, 1],
            "joint_acc": (logits.softmax(-1).sum(1).argmax(-1) == answer[:, 0]).float(),
            "cut_prompts": batch["cut"],
        }
