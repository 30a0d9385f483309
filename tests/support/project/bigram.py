"""A user's own language model, which knows nothing of the transformers library."""

from torch import nn
from torch.nn import functional

from twinstep import Ratio


class Bigram(nn.Module):
    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)

    def forward(self, batch, knobs):
        logits = self.head(self.embed(batch["input_ids"][:, :-1]))
        targets = batch["labels"][:, 1:].long()
        losses = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return {"loss": Ratio(losses.sum(1), (targets != -100).sum(1))}
