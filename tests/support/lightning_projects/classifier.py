"""A classifier whose network, optimizer and scheduler are injected. It knows only Lightning."""

import torch
from lightning import LightningDataModule, LightningModule
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score


class Digits(LightningDataModule):
    def __init__(self, sizes: tuple[int, int, int] = (105, 49, 30), batch_size=32, num_workers=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.per_device, self.parts = batch_size, None

    @property
    def num_classes(self):
        return 10

    def setup(self, stage=None):
        if self.trainer is not None:
            self.per_device = self.hparams.batch_size // self.trainer.world_size
        if self.parts is None:
            pixels, labels = (
                each[: sum(self.hparams.sizes)] for each in load_digits(return_X_y=True)
            )
            whole = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(labels))
            self.parts = random_split(whole, self.hparams.sizes, torch.Generator().manual_seed(4))

    def _loader(self, part, **more):
        workers = self.hparams.num_workers
        return DataLoader(self.parts[part], batch_size=self.per_device, num_workers=workers, **more)

    def train_dataloader(self):
        return self._loader(0, shuffle=True, generator=torch.Generator().manual_seed(7))

    def val_dataloader(self):
        return self._loader(1)

    def test_dataloader(self):
        return self._loader(2)

    predict_dataloader = test_dataloader


class Dense(nn.Module):
    def __init__(self, width=24, classes=10):
        super().__init__()
        first = nn.Linear(64, width, bias=False)
        self.layers = nn.Sequential(first, nn.BatchNorm1d(width), nn.Tanh())
        self.head, self.spare = nn.Linear(width, classes), nn.Linear(2, 2)

    def forward(self, pixels):
        return self.head(self.layers(pixels))


class Classifier(LightningModule):
    def __init__(self, net: nn.Module, optimizer: torch.optim.Optimizer, scheduler=None):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net, self.criterion = net, nn.CrossEntropyLoss()
        self.train_loss, self.train_acc = MeanMetric(), MulticlassAccuracy(10, average="micro")
        scores = {"f1": MulticlassF1Score(10), "recall": MulticlassAccuracy(10)}
        self.train_scores = MetricCollection(scores, prefix="train/")
        self.val_scores = self.train_scores.clone(prefix="val/")
        self.val_acc, self.val_auc = self.train_acc.clone(), MulticlassAUROC(10)
        self.val_best, self.test_acc = MaxMetric(), self.train_acc.clone()

    def forward(self, pixels):
        return self.net(pixels)

    def on_train_start(self):
        self.val_best.reset()

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        loss = self.criterion(scores := self(pixels), labels)
        self.train_loss(loss, weight=len(labels))
        self.train_acc(scores, labels)
        self.train_scores.update(scores, labels)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True)
        self.log_dict(self.train_scores, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        scores = self(pixels)
        for metric in (self.val_acc, self.val_auc, self.val_scores):
            metric.update(scores, labels)
        self.log("val/loss", self.criterion(scores, labels))
        self.log_dict({"val/acc": self.val_acc, "val/auc": self.val_auc})
        self.log_dict(self.val_scores)

    def on_validation_epoch_end(self):
        self.val_best(self.val_acc.compute())
        self.log("val/best", self.val_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.test_acc(self(batch[0]), batch[1])
        self.log("acc", self.test_acc)

    def predict_step(self, batch, batch_idx):
        return self(batch if isinstance(batch, torch.Tensor) else batch[0]).softmax(1)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"},
        }
