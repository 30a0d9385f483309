"""Plain torch modules that report what sharding costs them."""

import psutil
import torch
from stranger_torch import Net
from torch import nn

from twinstep_lightning import internals


class Large(nn.Module):
    """Has 170 MB of parameters, and comes back to them as people's constructors do."""

    def __init__(self, features, nosy=False):
        super().__init__()
        before = psutil.Process().memory_info().rss
        self.stem = nn.Linear(features, 512)
        layer = nn.TransformerEncoderLayer(512, 4, 2048, dropout=0.0, batch_first=True)
        self.body = nn.TransformerEncoder(layer, 13)
        self.inner, self.outer = nn.Linear(512, 512), nn.Linear(512, 512)
        self.outer.weight = self.inner.weight
        for each in self.parameters():
            if each.dim() > 1:
                nn.init.normal_(each, std=0.02)
        for number, each in enumerate(self.body.layers):
            each.linear2.weight.data /= number + 1
        first = self.body.layers[0].linear1.weight
        self.register_buffer("start", first.T.detach().clone())
        if nosy and torch.distributed.get_rank() == 0:
            print(self.body.layers[1].linear1.weight.std())
        self.grown = psutil.Process().memory_info().rss - before

    def forward(self, batch, knobs):
        x = self.outer(self.inner(self.body(self.stem(batch["x"])[:, None])))
        errors = (x.mean((1, 2)) - batch["y"]).square()
        return {"loss": errors, "grown": torch.full_like(errors, self.grown)}


class Mixed(Net):
    """Uses three of its matrices in float32, and reports how many bytes its rank has gathered."""

    def __init__(self, features):
        super().__init__(features, width=64)
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
        self.sent, gather = 0, internals.AllGather.__call__

        def counting(comm, output_tensor, input_tensor, group, async_op=False):
            self.sent += input_tensor.nbytes
            return gather(comm, output_tensor, input_tensor, group, async_op)

        internals.AllGather.__call__ = counting

    def forward(self, batch, knobs):
        sent, self.sent = self.sent, 0
        x = self.stem(batch["x"])
        for block in self.blocks[1:]:
            x = x + torch.tanh(block(x))
        with torch.autocast("cpu", enabled=False):
            guesses = self.head(self.blocks[0](x.float()))[:, 0]
        errors = (guesses - batch["y"]).square() + self.stem.weight.abs().sum()
        return {"loss": errors, "sent": torch.full_like(errors, sent)}


class Late(Net):
    """Penalises a matrix, in float32, from its third step on."""

    def __init__(self, features):
        super().__init__(features)
        self.steps = 0

    def forward(self, batch, knobs):
        self.steps += self.training
        errors = (self.head(self.stem(batch["x"]))[:, 0] - batch["y"]).square()
        return {"loss": errors + (self.stem.weight.abs().sum() if self.steps > 2 else 0)}


class Probing(nn.Module):
    """Tries its 48 MB of layers while it is built, in ways that do not pass through Python."""

    def __init__(self, features):
        super().__init__()
        self.stem = nn.Linear(features, 1024)
        self.body = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))
        x = torch.randn(2, 1024, requires_grad=True)
        (slope,) = torch.autograd.grad(self.body(x).sum(), x)
        mapped = torch.vmap(self.body)(x)
        scripted = torch.jit.script(self.body)(x)
        sparse = torch.eye(2).to_sparse_csr() @ x
        self.register_buffer("found", torch.cat([slope, mapped, scripted, sparse]).detach())

    def forward(self, batch, knobs):
        x = self.body(self.stem(batch["x"])) + self.found.sum(0)
        return {"loss": (x.mean(1) - batch["y"]).square()}
