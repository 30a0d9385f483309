"""A datamodule that knows nothing of Twinstep."""

import torch
from lightning import LightningDataModule
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Dataset, random_split


class Noisy(Dataset):
    def __init__(self, examples, amount):
        self.examples, self.amount = examples, amount

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        pixels, label = self.examples[index]
        return pixels + self.amount * torch.randn_like(pixels), label


class Digits(LightningDataModule):
    def __init__(self, batch_size=64, noise=0.1, num_workers=0):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        pixels, labels = load_digits(return_X_y=True)
        examples = list(zip(torch.tensor(pixels).float() / 16, labels, strict=True))
        seeded = torch.Generator().manual_seed(0)
        self.train, self.val, self.test = random_split(examples, [0.7, 0.15, 0.15], seeded)

    def train_dataloader(self):
        noisy, workers = Noisy(self.train, self.hparams.noise), self.hparams.num_workers
        return DataLoader(noisy, self.hparams.batch_size, shuffle=True, num_workers=workers)

    def val_dataloader(self):
        return DataLoader(self.val, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.hparams.batch_size)
