"""The Python in a `training_step` keeps its meaning on JAX, or is refused with its line."""

import copy
import math
import warnings

import jax
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Collated, Place
from twinstep.contracts.hooks import HookedModel, Situation
from twinstep.contracts.optimization import OptimizationPlan, Stage, Update
from twinstep.contracts.optimizer_config import RuleConfig
from twinstep.contracts.step import Phase, StepPlan
from twinstep.data.loaders.batching import of_collated
from twinstep.errors import UsageError
from twinstep_bridge.trainer import make_trainer
from twinstep_jax.layout import Layout
from twinstep_lightning.lightning_module import ModuleAdapter

pytestmark = pytest.mark.system
STEPS, PER_EPOCH = 6, 3
POINTS = torch.randn(4 * PER_EPOCH, 4, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader([{"x": each, "name": f"row {n}"} for n, each in enumerate(POINTS)], 4)
STRENGTH = {"value": 1.0}


def on_jax(module):
    settings, model = BackendConfig(name="jax"), HookedModel()
    model.torch = lambda facts: ModuleAdapter(module, Situation(backend=settings), facts)
    spec = TrainerSpec(model, {}, settings, 0, 0, 4, check_gradients=False)
    trainer = make_trainer(spec, Layout(jax.devices()[:1], (1, 1)))
    updates = {"main": Update("main", "__call__", RuleConfig(name="own"), {})}
    stages, phase = {"": Stage(frozenset(), ("main",))}, Phase("", 0, STEPS, (), ("main",))
    trainer.load(OptimizationPlan(updates, stages, frozenset(), {}, None), {})
    for step, batch in enumerate([*LOADER] * (STEPS // PER_EPOCH)):
        epoch, number = divmod(step, PER_EPOCH)
        trainer.hooks.begin_step(step, Place(epoch, number, number + 1 == PER_EPOCH, 4, 4 * step))
        trainer.step(of_collated([Collated(batch, 4)]), StepPlan(step, phase, {}))
        trainer.hooks.end_step(last=step + 1 == STEPS, log=True)
    return trainer


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.seen = nn.Linear(4, 4), nn.Linear(4, 4), []

    def loss(self, batch):
        return F.mse_loss(self.second(self.first(batch["x"]).tanh()), batch["x"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_train_end(self):
        self.seen.append(torch.cat([each.detach().flatten() for each in self.parameters()]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.strength, None


class Tempered(nn.Module):
    heat = 1.0

    def forward(self, x):
        return (x / self.heat).tanh()


class Numbers(Base):
    """Uses numbers that change in every step, also in the backward pass."""

    def __init__(self):
        super().__init__()
        self.tempered, self.total, self.count = Tempered(), torch.zeros(()), 0.5

    def on_train_batch_start(self, batch, batch_idx):
        self.tempered.heat = 2 + math.sin(self.global_step)

    def training_step(self, batch, batch_idx):
        hidden = Reversed.apply(self.first(batch["x"]), self.global_step / 10)
        guess = self.second(checkpoint(self.tempered, hidden, use_reentrant=False))
        loss = F.mse_loss(guess, batch["x"]) * torch.tensor(self.current_epoch + 1.0)
        loss += 0.1**batch_idx * guess.mean() - self.total / 9 * guess.std()
        self.total += loss.detach()
        self.count += loss.item()
        self.seen.extend(guess[0].tolist())
        self.seen.append([self.count, self.lr_schedulers().get_last_lr()[0]])
        return loss


class Switches(Base):
    """Reads what hooks create, replace and change inside other objects."""

    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"power": 2})
        self.activation, self.is_due, STRENGTH["value"] = torch.tanh, False, 1.0
        self.register_buffer("shift", torch.zeros(4), persistent=False)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 1:
            self.late = "here"
        if self.global_step == 2:
            self.activation = torch.sin
        if self.global_step == 3:
            self.hparams.power = 4
        if self.global_step == 4:
            self.shift.data += 1
        STRENGTH["value"] = 3.0 if self.global_step == 5 else 1.0
        self.seen.append(float(self.is_due))
        self.is_due = self.global_step > 0

    def training_step(self, batch, batch_idx):
        self.is_due = False
        guess = self.second(self.activation(self.first(batch["x"] + self.shift)))
        loss = (guess - batch["x"]).pow(self.hparams.power).mean() * STRENGTH["value"] / 9
        return loss * 2 if hasattr(self, "late") else loss


class Meddling(Base):
    """Reaches weights, gradients and moments in every way, and skips a batch."""

    def on_train_start(self):
        self.views, self.kept = [self.first.bias.data], None

    def training_step(self, batch, batch_idx):
        return None if self.global_step == 2 else self.loss(batch)

    def on_after_backward(self):
        self.seen.append(torch.zeros(4, 4) if self.kept is None else self.kept.clone())
        self.kept = self.second.weight.grad
        self.first.weight.grad = self.first.weight.grad.sign() / 9

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["weight_decay"] = 0.1 * batch_idx
        optimizer.step(closure=closure)
        self.second.bias.data = self.second.bias.data / 2

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.views[0].add_(0.1)

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].state[self.first.weight]["momentum_buffer"].neg_()


@pytest.mark.parametrize(
    ("kind", "compilations"),
    [(Numbers, 2), pytest.param(Switches, 6, marks=pytest.mark.learn), (Meddling, 2)],
)
def test_a_module_sees_what_it_would_under_the_trainer(kind, compilations):
    theirs = copy.deepcopy(ours := kind())
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with warnings.catch_warnings(action="ignore"):
        L.Trainer(max_steps=STEPS, **dict.fromkeys(quiet, False)).fit(theirs, LOADER)
    assert on_jax(ours).compilations() == compilations
    torch.testing.assert_close(ours.seen, theirs.seen, rtol=1e-5, atol=1e-5)


class Branching(Base):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss / 2 if loss.item() > 1 else loss


class Remembering(Base):
    def training_step(self, batch, batch_idx):
        self.seen.append(loss := self.loss(batch))
        return loss / len(self.seen)


class Reading(Base):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * len(batch["name"][0])


class Measuring(Base):
    def setup(self, stage):
        self.error = MeanSquaredError()

    def training_step(self, batch, batch_idx):
        return self.error(self.first(batch["x"]), batch["x"])


class Clamping(Base):
    def training_step(self, batch, batch_idx):
        self.first.weight.data.clamp_(-1, 1)
        return self.loss(batch)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Branching, ["the result of .item()", "loss.item() > 1"]),
        (Remembering, ["the contents of self.seen", "len(self.seen)"]),
        (Reading, ["the batch's texts", 'batch["name"]', "collate_fn"]),
        (Measuring, ["a metric's value", "torchmetrics.functional"]),
        (Clamping, ["changes its parameter first.weight", "clamp_"]),
    ],
)
def test_what_cannot_be_traced_is_refused(kind, words):
    with pytest.raises(UsageError) as caught:
        on_jax(kind())
    assert all(each in str(caught.value) for each in words), caught.value
