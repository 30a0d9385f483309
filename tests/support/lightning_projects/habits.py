"""Small `LightningModule`s, each with one habit."""

import copy
import os
import pickle
import time

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric


class Small(L.LightningModule):
    """Its first input is the example's number. The sums show which examples it has seen."""

    def __init__(self, dropout=0.0, delay=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 6), nn.Dropout(dropout), nn.Linear(6, 3))
        self.numbers, self.delay = CatMetric(), delay

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0] / 10), batch[1])

    def training_step(self, batch, batch_idx):
        time.sleep(self.delay)
        self.log("sum", batch[0][:, 0].sum(), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.numbers.update(batch[0][:, 0])

    def on_validation_epoch_end(self):
        numbers = self.numbers.compute()
        self.log_dict({"count": len(numbers), "distinct": len(numbers.unique())})
        self.numbers.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.05, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Talkative(Small):
    """Writes each hook's name, and where the run stands, to the file `HOOKS`."""


def _announcing(name):
    def hook(self, *arguments, **options):
        numbers = [each for each in arguments if type(each) is int]
        with open(os.environ["HOOKS"], "a") as file:  # noqa: PTH123
            print(
                name, self.current_epoch, self.global_step, self.net.training, *numbers, file=file
            )
        return getattr(Small, name)(self, *arguments, **options)

    return hook


_HOOKS = """setup teardown prepare_data configure_model on_fit_start on_fit_end on_train_start
    on_train_end on_train_epoch_start on_train_epoch_end on_train_batch_start on_train_batch_end
    training_step on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step
    on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer lr_scheduler_step
    on_validation_model_zero_grad on_validation_model_eval on_validation_start validation_step
    on_validation_epoch_start on_validation_batch_start on_validation_batch_end on_validation_end
    on_validation_epoch_end configure_optimizers"""
for _name in _HOOKS.split():
    setattr(Talkative, _name, _announcing(_name))


class Manual(Small):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class OwnBackward(Small):
    def backward(self, loss):
        loss.backward()


class Old(Small):
    def validation_epoch_end(self, outputs):
        pass


class WithCallback(Small):
    def configure_callbacks(self):
        return [L.pytorch.callbacks.EarlyStopping("count")]


class TwoOptimizers(Small):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[n].parameters(), 0.1) for n in (0, 2)]


class LineSearch(Small):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Stopping(Small):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = True


class Saving(Small):
    def on_train_start(self):
        self.trainer.save_checkpoint("mine.ckpt")


class Misnamed(Small):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "distinkt"}


class Teacher(Small):
    """Moves a weight in the forward pass, where FSDP shows it only a copy."""

    def __init__(self):
        super().__init__()
        self.target = nn.Parameter(torch.zeros(4), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.target.data += 1
        return self.loss(batch)


class Averaging(Small):
    """Keeps a moving average of a layer by assigning to `.data`, and trains towards it."""

    def __init__(self):
        super().__init__()
        self.averages = nn.ModuleList(nn.Linear(8, 6).requires_grad_(False) for _ in range(2))

    def average(self, layer):
        for own, other in zip(layer.parameters(), self.net[0].parameters(), strict=True):
            own.data = own.data * 0.5 + other.data * 0.5

    def training_step(self, batch, batch_idx):
        self.average(self.averages[0])
        return self.loss(batch) + sum(each(batch[0]).mean() for each in self.averages)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average(self.averages[1])


class LateLayer(Small):
    def on_fit_start(self):
        self.copy = copy.deepcopy(self.net)


class SamplingAlone(Small):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.net(torch.ones(1, 8))


class Augmenting(L.LightningDataModule):
    """Shifts the training batches by the epoch, on the device."""

    def train_dataloader(self):
        return DataLoader([(torch.zeros(8), 0)] * 6, batch_size=2)

    def val_dataloader(self):
        return DataLoader([(torch.full([8], float(n)), 0) for n in range(4)], batch_size=2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            batch[0] += self.trainer.current_epoch
        else:
            batch[0] *= self.trainer.validating
        return batch


class Counting(Small):
    """Works out its schedule's length as transformers' examples do, and pickles itself."""

    def configure_optimizers(self):
        trainer = self.trainer
        batches = len(trainer.datamodule.train_dataloader()) // trainer.num_devices
        self.total = batches // trainer.accumulate_grad_batches * trainer.max_epochs
        return super().configure_optimizers()

    def on_train_epoch_end(self):
        self.log("total", float(self.total))
        assert self.optimizers().optimizer is self.trainer.optimizers[0]
        assert pickle.loads(pickle.dumps(self)).total == self.total


def build(dropout=0.0):
    return Small(dropout)
