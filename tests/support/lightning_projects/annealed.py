"""Modules whose `training_step` is full of Python. They know only Lightning."""

import math
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection


@dataclass
class Rows:
    inputs: torch.Tensor
    targets: torch.Tensor
    names: list[str]


def collate(examples):
    inputs, targets, names = zip(*examples, strict=True)
    return Rows(torch.stack(inputs), torch.stack(targets), list(names))


class Annealed(L.LightningModule):
    def __init__(self, rule="AdamW", options=None):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 2)
        self.gain = nn.Parameter(torch.ones(1))
        self.scores = MetricCollection([MeanAbsoluteError(), MeanSquaredError()])
        self.losses, self.rows, self.centre, self.pull = [], 0, torch.zeros(8), 0.0

    def _loader(self, count, seed):
        inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
        rows = [(each, each[:2] * each[2:4], f"row {n}") for n, each in enumerate(inputs)]
        return DataLoader(rows, batch_size=8, collate_fn=collate)

    def train_dataloader(self):
        return self._loader(32, seed=0)

    def val_dataloader(self):
        return self._loader(11, seed=1)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return Rows(batch.inputs.to(device), batch.targets.to(device), batch.names)

    def forward(self, inputs):
        return self.head(self.body(inputs).tanh()) * self.gain

    def on_train_batch_start(self, batch, batch_idx):
        self.pull = 0.3 + 0.2 * math.cos(self.global_step)

    def training_step(self, batch, batch_idx):
        hidden = self.body(batch.inputs).tanh()
        guess = self.head(hidden) * self.gain
        warmth = min(1.0, (self.global_step + 1) / 6)
        loss = warmth * F.mse_loss(guess, batch.targets)
        loss = loss + (hidden - self.centre).square().mean() * self.pull / (1 + self.current_epoch)
        self.centre = 0.9 * self.centre + 0.1 * hidden.detach().mean(0)
        self.rows += len(batch.inputs)
        self.losses.append(loss.detach())
        self.log_dict(self.scores(guess, batch.targets))
        self.log("doubled", 2 * loss.item())
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.log("warmth", warmth)
        if batch_idx % 2:
            self.log("odd", guess.mean(), on_step=False, on_epoch=True, batch_size=8)
        return {"loss": loss, "names": batch.names}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("last_row", float(outputs["names"][-1].split()[1]))

    def validation_step(self, batch, batch_idx):
        self.log("error", F.mse_loss(self(batch.inputs), batch.targets).item(), batch_size=1)

    def on_train_epoch_end(self):
        self.log_dict({"mean": torch.stack(self.losses).mean(), "rows": float(self.rows)})
        self.losses.clear()

    def configure_optimizers(self):
        groups = [
            {"params": self.body.parameters()},
            {"params": [*self.head.parameters(), self.gain], "weight_decay": 0.0},
        ]
        kind, options = getattr(torch.optim, self.hparams.rule), self.hparams.options or {}
        optimizer = kind(groups, 0.01, weight_decay=0.1, **options)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=13)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]
