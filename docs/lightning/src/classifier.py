"""A module that knows nothing of Twinstep."""

import torch.nn.functional as F
from lightning import LightningModule
from torchmetrics.classification import MulticlassAccuracy


class Classifier(LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(ignore=["net"])
        self.net, self.accuracy = net, MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        return F.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        self.accuracy.update(scores := self.net(pixels), labels)
        self.log_dict({"loss": F.cross_entropy(scores, labels), "accuracy": self.accuracy})

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        scheduler = self.hparams.scheduler(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}
