"""An autoencoder that has its own data and lives in its hooks. It knows only Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler


class Autoencoder(L.LightningModule):
    def __init__(self, code=4, thaw_at=1):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, code))
        self.decoder, self.thaw_at = nn.Linear(code, 12), thaw_at
        self.encoder[0].requires_grad_(False)
        self.sparsity, self.errors, self.seen = 0.0, [], 0

    def setup(self, stage):
        draw = torch.Generator().manual_seed(0)
        self.points = torch.randn(79, 3, generator=draw) @ torch.randn(3, 12, generator=draw)

    def train_dataloader(self):
        order = SubsetRandomSampler(range(54), torch.Generator().manual_seed(1))
        return DataLoader(self.points, batch_size=16, sampler=order)

    def val_dataloader(self):
        return DataLoader(self.points[54:], batch_size=8)

    def on_fit_start(self):
        with torch.no_grad():
            self.decoder.weight.mul_(0.5)
        self.probe = torch.eye(4, device=self.device)

    def on_train_epoch_start(self):
        self.sparsity += 0.05
        if self.current_epoch == self.thaw_at:
            self.encoder[0].requires_grad_(True)
            self.optimizers().add_param_group({"params": self.encoder[0].parameters(), "lr": 0.01})

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch.tanh()

    def training_step(self, batch, batch_idx):
        code = self.encoder(batch)
        error = F.mse_loss(self.decoder(code), batch)
        self.log_dict({"error": error, "place": float(batch_idx + 100 * self.global_step)})
        return error + self.sparsity * code.abs().mean()

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.2))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += 1
        with torch.no_grad():
            self.decoder.weight.clamp_(-0.22, 0.22)

    def validation_step(self, batch, batch_idx):
        self.errors.append((self.decoder(self.encoder(batch)) - batch).square().mean(1))

    def on_validation_epoch_end(self):
        self.log("median", self.all_gather(torch.cat(self.errors)).flatten().median())
        self.log("spread", self.decoder(self.probe).std() + self.sparsity)
        self.errors.clear()

    def on_train_epoch_end(self):
        self.log("batches", float(self.seen))
        self.log("last_median", self.trainer.callback_metrics["median"])
        with torch.no_grad():
            self.decoder.bias.mul_(0.9)

    def configure_optimizers(self):
        learning = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.SGD(learning, lr=0.3, momentum=0.9, weight_decay=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]
