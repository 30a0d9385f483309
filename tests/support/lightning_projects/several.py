"""A module with two validation loaders and two test loaders, as Lightning's manual has them."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError


def points(count, shift=0.0):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True) + shift)


class Shifts(LightningDataModule):
    def __init__(self, named=False):
        super().__init__()
        self.named = named

    def train_dataloader(self):
        return DataLoader(points(32), batch_size=8)

    def val_dataloader(self):
        loaders = [DataLoader(points(11), batch_size=4), DataLoader(points(7, 2.0), batch_size=6)]
        return dict(zip(("near", "far"), loaders, strict=True)) if self.named else loaders

    def test_dataloader(self):
        return [DataLoader(points(5), batch_size=4), DataLoader(points(9, 3.0), batch_size=4)]


class Line(LightningModule):
    def __init__(self, shared=False):
        super().__init__()
        self.layer, self.shared, self.epochs = nn.Linear(3, 1), shared, 0
        self.errors = nn.ModuleList([MeanAbsoluteError(), MeanAbsoluteError()])

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def on_validation_epoch_start(self):
        self.seen = set()
        self.epochs += 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        found, error = self.layer(batch[0]), self.errors[0 if self.shared else dataloader_idx]
        error(found, batch[1])
        self.seen = self.seen | {dataloader_idx}
        self.log_dict({"loss": nn.functional.mse_loss(found, batch[1]), "error": error})

    def on_validation_epoch_end(self):
        self.log_dict({"loaders": float(len(self.seen)), "epochs": float(self.epochs)})

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("final", nn.functional.mse_loss(self.layer(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)
