"""Trains the projects in `lightning_projects/` with Lightning's own `Trainer`, as a reference."""

import functools
import sys

import lightning
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from commands import CHECKOUT

PROJECTS = CHECKOUT / "tests/support/lightning_projects"
OURS = {f"train/{each}" for each in ("grad_norm", "examples", "epoch", "skipped")}


def project(name, *overrides):
    return [f"--config-dir={PROJECTS}", f"+experiment={name}", *overrides]


class Recorder(lightning.pytorch.loggers.Logger, lightning.Callback):
    """Collects what is logged under Twinstep's names, and saves the weights before any hook."""

    name = version = "recorder"

    def __init__(self, first_weights):
        self.first_weights, self.results = first_weights, {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        prefix = "eval" if self.trainer.validating else "train"
        for name, value in metrics.items():
            if name != "epoch":
                self.results[step + 1, f"{prefix}/{name}"] = value

    def on_fit_start(self, trainer, module):
        self.trainer = trainer
        torch.save({"state_dict": module.state_dict()}, self.first_weights)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for number, group in enumerate(trainer.optimizers[0].param_groups):
            name = f"train/lr_{number}" if number else "train/lr"
            self.results[trainer.global_step + 1, name] = group["lr"]

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.results[trainer.global_step, "train/loss"] = float(outputs["loss"])


@functools.cache
def fitted(name, folder):
    """Returns the trainer, its results by step and key, and the path of the first weights."""
    if str(PROJECTS) not in sys.path:
        sys.path.append(str(PROJECTS))
    config = OmegaConf.load(PROJECTS / "experiment" / f"{name}.yaml")
    steps, recorder = str(config.schedule.steps), Recorder(folder / f"{name}.ckpt")
    unit = "max_epochs" if steps.endswith("epochs") else "max_steps"
    trainer = lightning.Trainer(
        **{unit: int(steps.removesuffix("epochs"))},
        gradient_clip_val=OmegaConf.select(config, "optimizer.clip"),
        logger=recorder,
        callbacks=[recorder],
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.manual_seed(5)
    trainer.fit(instantiate(config.model), datamodule=instantiate(config.get("dataset")))
    return trainer, recorder.results, recorder.first_weights


def assert_as_fitted(run, trainer, expected):
    """Everything that was logged, and the last weights."""
    found = {key: value for key, value in run.results.items() if key[1] not in OURS}
    found = {key: value for key, value in found.items() if key[1] != "eval/examples"}
    # A Trainer that stops within an epoch does not evaluate, and we always do at the end.
    assert all(
        key[0] == run.step and key[1][:5] == "eval/" for key in found.keys() - expected.keys()
    )
    for key, value in expected.items():
        assert found.get(key) == pytest.approx(value, rel=1e-5, abs=1e-5), (
            key,
            found.get(key),
            value,
        )
    for key, value in trainer.lightning_module.state_dict().items():
        np.testing.assert_allclose(run.weights()[key], value, 0, 1e-4, err_msg=key)
