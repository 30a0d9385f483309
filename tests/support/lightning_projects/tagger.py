"""A recurrent tagger on padded, time-major batches of similar lengths. It knows only Lightning."""

import random
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader


@dataclass
class Sentences:
    lengths: torch.Tensor
    tokens: torch.Tensor
    tags: torch.Tensor
    texts: list[str]


class ByBudget:
    """Fills each batch up to a number of tokens, so that epochs differ in their batches."""

    def __init__(self, texts, budget):
        self.lengths, self.budget, self.rng = list(map(len, texts)), budget, random.Random(1)

    def __iter__(self):
        order, batch = list(range(len(self.lengths))), []
        self.rng.shuffle(order)
        for index in order:
            if sum(self.lengths[each] for each in (*batch, index)) > self.budget:
                yield batch
                batch = []
            batch.append(index)
        yield batch


def pad(texts):
    rows = [torch.tensor([ord(letter) - 96 for letter in text]) for text in texts]
    tags = pad_sequence([row.cumsum(0) % 3 for row in rows], padding_value=-100)
    return Sentences(torch.tensor(list(map(len, rows))), pad_sequence(rows), tags, texts)


class Words(pl.LightningDataModule):
    def __init__(self, budget=40):
        super().__init__()
        self.budget = budget

    def setup(self, stage):
        rng, self.vocabulary = random.Random(0), 7
        self.texts = ["".join(rng.choices("abcdef", k=rng.randint(2, 11))) for _ in range(47)]

    def train_dataloader(self):
        texts = self.texts[:30]
        return DataLoader(texts, batch_sampler=ByBudget(texts, self.budget), collate_fn=pad)

    def val_dataloader(self):
        return DataLoader(self.texts[30:], batch_size=5, collate_fn=pad)


class Tagger(pl.LightningModule):
    def __init__(self, width=12, lr=0.02, **kwargs):
        super().__init__()
        self.save_hyperparameters()
        self.recurrent, self.head = nn.GRU(width, width), nn.Linear(width, 3)

    def setup(self, stage):
        self.embedding = nn.Embedding(self.trainer.datamodule.vocabulary, self.hparams.width)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return Sentences(batch.lengths, batch.tokens.to(device), batch.tags.to(device), batch.texts)

    def _loss(self, batch):
        embedded = self.embedding(batch.tokens)
        packed = pack_padded_sequence(embedded, batch.lengths, enforce_sorted=False)
        scores = self.head(pad_packed_sequence(self.recurrent(packed)[0])[0])
        return F.cross_entropy(scores.flatten(0, 1), batch.tags.flatten())

    def training_step(self, batch):
        loss, tokens = self._loss(batch), sum(map(len, batch.texts))
        self.log("nll", loss, on_epoch=True, batch_size=tokens)
        self.log("tokens", float(tokens), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": loss, "tokens": tokens}

    def validation_step(self, batch, batch_idx):
        self.log("nll", self._loss(batch), batch_size=int(batch.lengths.sum()))
        self.log("longest", batch.lengths.max().float(), reduce_fx=torch.max)

    def configure_optimizers(self):
        biases = [p for name, p in self.named_parameters() if "bias" in name]
        weights = [p for name, p in self.named_parameters() if "bias" not in name]
        groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0, "lr": 0.05}]
        optimizer = torch.optim.AdamW(groups, self.hparams.lr, weight_decay=self.hparams.decay)
        steps = self.trainer.max_steps
        warm = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: min(n + 1, 3) / 3 - n / steps / 2
        )
        return [optimizer], [{"scheduler": warm, "interval": "step"}]
