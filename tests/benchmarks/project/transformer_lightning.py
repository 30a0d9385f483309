"""A language model of torch's stock layers, as an ordinary `LightningModule` with its loader."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, LENGTH = 1024, 128


class Transformer(lightning.LightningModule):
    def __init__(self, width=128, depth=4, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.embed, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head = nn.Linear(width, VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH), False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places.weight
        return self.head(self.encoder(x, self.mask, is_causal=True))

    def training_step(self, batch, batch_idx):
        (tokens,) = batch
        loss = F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def train_dataloader(self):
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(VOCABULARY, (2**16, LENGTH + 1), generator=seeded)
        data = torch.utils.data.TensorDataset(tokens)
        return torch.utils.data.DataLoader(data, self.hparams.batch_size, shuffle=True)
