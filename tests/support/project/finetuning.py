"""A LightningModule that would train its body from the second epoch, and never trains its neck."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).requires_grad_(False)
        self.neck, self.head = nn.Linear(6, 6), nn.Linear(6, 2)

    def on_train_epoch_start(self):
        self.body.train().requires_grad_(self.current_epoch > 0)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.head(self.neck(self.body(x))), y)

    def configure_optimizers(self):
        return torch.optim.AdamW([*self.body.parameters(), *self.head.parameters()], 0.01)

    def train_dataloader(self):
        x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x[:, :2]), batch_size=8)
