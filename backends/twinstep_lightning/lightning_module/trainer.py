"""Stands in for the `Trainer` that a module finds as `self.trainer`."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus

from twinstep.contracts.data import Facts
from twinstep.contracts.hooks import Situation
from twinstep.errors import Unsupported, UsageError
from twinstep_lightning.lightning_module.logs import Logs
from twinstep_lightning.lightning_module.ranks import Strategy

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_STOP = "To end a run early, use early_stop.metric, or a Controller that returns Stop."


class StandIn:
    """Answers what modules ask of a `Trainer`, and refuses the rest by name."""

    sanity_checking = fast_dev_run = barebones = interrupted = should_stop = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = ckpt_path = None
    callbacks = checkpoint_callbacks = ()
    limit_train_batches, num_sanity_val_steps = 1.0, 0

    def __init__(self, module: Any, situation: Situation, facts: Facts) -> None:
        backend, self._situation = situation.backend, situation
        # On JAX, one step sees the batch of all devices.
        devices, nodes = (1, 1) if backend.name == "jax" else (backend.devices, backend.nodes)
        vars(self).update(
            lightning_module=module,
            model=module,
            datamodule=situation.datamodule or _FromFacts(**facts),
            strategy=(strategy := Strategy(situation.rank, devices * nodes)),
            logs=Logs(module, strategy.gather),
            world_size=devices * nodes,
            num_devices=devices,
            num_nodes=nodes,
            accumulate_grad_batches=backend.microbatches,
            global_rank=situation.rank,
            local_rank=situation.local_rank,
            node_rank=situation.rank // devices,
            is_global_zero=situation.rank == 0,
            precision=_PRECISIONS.get(backend.precision, "32-true"),
            gradient_clip_val=situation.clip,
            log_every_n_steps=situation.log_every,
            default_root_dir=str(situation.folder or "."),
            lr_scheduler_configs=[],
            stage=situation.stage,
            current_epoch=0,
            global_step=0,
            is_last_batch=False,
            num_val_batches=[],
        )

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"self.trainer.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "should_stop" and value:
            raise Unsupported("Setting self.trainer.should_stop", _STOP)
        if name not in (*vars(self), "_situation", "should_stop"):
            raise Unsupported(f"Setting self.trainer.{name}")
        vars(self)[name] = value

    @contextlib.contextmanager
    def as_one_device(self) -> Iterator[None]:
        """Describes the run as one device would make it from the loader's own batches."""
        names = "world_size", "num_devices", "num_nodes", "accumulate_grad_batches"
        real = {name: getattr(self, name) for name in names}
        vars(self).update(dict.fromkeys(names, 1))
        self.accumulate_grad_batches = self._situation.loader_batches
        yield
        vars(self).update(real)

    training = property(lambda self: self.stage == "fit")
    validating = property(lambda self: self.stage == "validate")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.stage in ("validate", "test"))
    num_test_batches = num_predict_batches = property(lambda self: self.num_val_batches)
    train_dataloader = property(lambda self: self.datamodule.train_dataloader())
    val_dataloaders = property(lambda self: self.datamodule.val_dataloader())
    test_dataloaders = property(lambda self: self.datamodule.test_dataloader())
    log_dir = property(lambda self: self.logger.log_dir if self.logger else self.default_root_dir)
    loggers = property(lambda self: [self.logger] if self.logger else [])

    @property
    def state(self) -> TrainerState:
        stage = RunningStage("train" if self.training else self.stage)
        return TrainerState(TrainerStatus.RUNNING, TrainerFn(self._situation.stage), stage)

    @property
    def optimizers(self) -> list[Any]:
        return list(self.strategy.optimizers)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(value) for name, value in self.logs.latest.items()}

    logged_metrics = progress_bar_metrics = callback_metrics

    @property
    def max_steps(self) -> int:
        if not self._situation.steps:
            raise UsageError("The module asks for the length of a run, and there is none here.")
        return self._situation.steps

    estimated_stepping_batches = max_steps

    @property
    def max_epochs(self) -> int:
        if not (per_epoch := self._situation.steps_per_epoch):
            raise UsageError("self.trainer.max_epochs needs a training set that has a __len__.")
        return -(-self.max_steps // per_epoch)

    @property
    def num_training_batches(self) -> float:
        return (self._situation.steps_per_epoch or float("inf")) * self.accumulate_grad_batches

    @functools.cached_property
    def logger(self) -> Any:
        """Returns the logger that a `Trainer` has by default. It writes into the run's folder."""
        if not self._situation.folder:
            return None
        loggers = importlib.import_module("lightning.pytorch.loggers")
        importlib.import_module(
            "lightning.pytorch.utilities"
        ).rank_zero_only.rank = self.global_rank
        has_board = importlib.util.find_spec("tensorboard")
        kind = loggers.TensorBoardLogger if has_board else loggers.CSVLogger
        return kind(self._situation.folder, version="")

    def flush(self) -> None:
        if logger := vars(self).get("logger"):
            logger.finalize("success")

    def print(self, *arguments: Any, **options: Any) -> None:
        if self.is_global_zero:
            print(*arguments, **options)


class _FromFacts(SimpleNamespace):
    """Stands in for a datamodule that is not there, with the facts that were stored of it."""

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(
            f"self.trainer.datamodule.{name}, without the datamodule,",
            "Only its whole numbers and lists of names are stored with the weights.",
        )
