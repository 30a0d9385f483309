import torch
from torch import nn
from torch.nn import functional as F
from toy import FEATURES, TARGETS

from twinstep import Carry, Ratio
from twinstep_lightning.collectives import all_gather
from twinstep_lightning.layers import BatchNorm


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        width = settings.width
        self.norm = BatchNorm(width) if settings.across_batch else nn.LayerNorm(width, eps=1e-6)
        self.up = nn.Linear(width, settings.hidden)
        self.dropout = nn.Dropout(settings.dropout)
        self.down = nn.Linear(settings.hidden, width)

    def forward(self, x):
        return x + self.down(self.dropout(torch.tanh(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.across_batch = settings.across_batch
        self.stem = nn.Linear(FEATURES, settings.width)
        self.blocks = nn.ModuleList([Block(settings) for _ in range(settings.depth)])
        self.head = nn.Linear(settings.width, TARGETS)
        self.gain = nn.Parameter(torch.ones(1))
        self.critic = nn.Sequential(nn.Linear(TARGETS, 4), nn.Tanh(), nn.Linear(4, 1))

    def guess(self, batch, knobs):
        x = self.stem(batch["x"])
        for block in self.blocks:
            x = block(x)
        return {"guess": self.gain * self.head(x), "index": batch["index"]}

    def forward(self, batch, knobs):
        guess = self.guess(batch, knobs)["guess"]
        errors = (guess - batch["y"]).square()
        if "critic" in knobs.active:
            errors = errors - 0.1 * self.critic(guess)
        if self.across_batch:
            scores = guess @ all_gather(guess).T
            errors = errors + knobs["contrast"] * scores.logsumexp(dim=1, keepdim=True)
        loss = Ratio((errors * batch["known"]).sum(1), batch["known"].sum(1))
        return {"loss": loss, "index": batch["index"], "guess": Carry(guess)}

    def criticise(self, batch, knobs):
        real, fake = self.critic(batch["y"])[:, 0], self.critic(batch["guess"])[:, 0]
        return {"loss": F.softplus(-real) + F.softplus(fake)}
