"""Runs a `LightningModule`'s steps, with the hooks that surround each batch."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from twinstep.config.kinds import is_lightning_module, overrides
from twinstep.contracts.data import COLLATED, Batch, Collated, Facts
from twinstep.contracts.hooks import Situation
from twinstep.contracts.optimization import Update
from twinstep.contracts.optimizer_config import MAIN, OWN, RuleConfig
from twinstep.contracts.outputs import Knobs, Ratio
from twinstep.contracts.seeding import seeded
from twinstep.contracts.tensors import Shape, Tensors
from twinstep.contracts.trees import rebuilt
from twinstep.errors import Unsupported, UsageError
from twinstep.training.totals import FLAGS
from twinstep_lightning import internals
from twinstep_lightning.adapter import Adapter
from twinstep_lightning.lightning_module.calls import IDLE
from twinstep_lightning.lightning_module.course import HOOK_NAMES, Course
from twinstep_lightning.lightning_module.logs import LogMethod
from twinstep_lightning.lightning_module.optimizer import OwnOptimizer
from twinstep_lightning.lightning_module.predictions import on_host
from twinstep_lightning.lightning_module.refusals import check_module
from twinstep_lightning.lightning_module.trainer import StandIn

_CHECKED_PASSES = 4
"""Sets how long all weights are watched for changes in a step. Frozen ones always are."""


class ModuleAdapter(Adapter):
    module: Any

    def __init__(self, module: Any, situation: Situation, facts: Facts) -> None:
        super().__init__(module)
        self._situation, self._trainer = situation, StandIn(module, situation, facts)
        self._attach()
        with self._trainer.as_one_device():
            if overrides(module, "prepare_data"):
                with seeded(situation.seed):  # The ranks' generators must stay alike.
                    situation.once(module.prepare_data, module.prepare_data_per_node)
            # What the stage `fit` creates is among the weights, so every command needs it.
            for stage in dict.fromkeys(["fit", situation.stage]):
                module.setup(stage=stage)
            module.configure_model()
        self._attach()
        check_module(module)
        self.hooks = self._course = Course(module, self._trainer, situation)
        self._call, self._logs = self._course.call, self._trainer.logs
        self._modes: dict[nn.Module, bool] = {}
        self._undo = contextlib.ExitStack()
        self._passes = 0

    def _attach(self) -> None:
        for each in self._lightning_modules():
            each.trainer, each.log = self._trainer, LogMethod(self._trainer.logs, each)

    def _lightning_modules(self) -> list[Any]:
        return [each for each in self.module.modules() if is_lightning_module(type(each))]

    def released(self) -> nn.Module:
        for each in self._lightning_modules():
            each.trainer = None
            vars(each).pop("log", None)
        return super().released()

    def set_training(self, training: bool) -> None:
        """Keeps each layer's own mode for training, as Lightning does."""
        if training:
            for layer, mode in self._modes.items():
                layer.training = mode
            self._modes = {}
        else:
            self._modes = self._modes or {each: each.training for each in self.module.modules()}
            stage = "validate" if self._trainer.training else self._trainer.stage
            getattr(self.module, f"on_{HOOK_NAMES[stage]}_model_eval")()

    def optimizer(self, update: Update, parameters: Mapping[str, nn.Parameter]) -> Any:
        if not self._situation.own_optimizer:
            return None
        with self._trainer.as_one_device():
            own = OwnOptimizer(self.module.configure_optimizers(), parameters, self._optimizer_step)
        self._course.adopt(own)
        return own

    def _own_optimizer(self) -> Any:
        update = Update(MAIN, "", RuleConfig(name=OWN), ())
        parameters = dict(self.module.named_parameters())
        return self._course.optimizer or self.optimizer(update, parameters)

    def optimized(self) -> Collection[str]:
        return list(self._own_optimizer().learning(()))

    def optimizer_state(self, shape: Shape) -> list[tuple[Shape, int]]:
        own = self._own_optimizer()
        weight = nn.Parameter(torch.empty(shape, device="meta"))
        weight.grad = torch.empty_like(weight)
        return [(tuple(each.shape), each.element_size()) for each in own.state_of(weight)]

    def learning(self, frozen: Collection[str]) -> dict[str, nn.Parameter] | None:
        own = self._course.optimizer
        return own.learning(frozen) if own else None

    def start(self, twin: Any, device: torch.device, stored: Tensors, trains: bool) -> None:
        self._device = device
        self._course.start(twin, device, stored, trains)

    def host_state(self) -> dict[str, torch.Tensor]:
        return self._course.saved()

    def microbatches(self, batch: Batch, count: int) -> list[Batch]:
        if COLLATED not in batch:
            return super().microbatches(batch, count)
        ones = batch["weight"].new_ones
        return [
            {COLLATED: [part], "weight": ones(part.size) if part.size else ones(1) * 0}
            for part in batch[COLLATED]
        ]

    def before_forward(self, batch: Batch) -> None:
        part = batch[COLLATED][0] if COLLATED in batch else self._of_columns(batch)
        trainer, self.number = self._trainer, self._course.next_batch_number()
        if not part.size:
            only = (_is_tally,) if trainer.training else ()
            self._undo.enter_context(self._course.attributes.forgetting(self._device, *only))
        loader = self._logs.loader or 0
        content = self._transfer("on_before_batch_transfer", part.content, loader)
        content = self._transfer("transfer_batch_to_device", content, self._device, loader)
        self.batch = self._transfer("on_after_batch_transfer", content, loader)
        self._logs.batch = self.batch, part.size
        if self._batch_hook("start", self.batch, self.number) == -1 and trainer.training:
            raise Unsupported("Ending an epoch by returning -1 from on_train_batch_start")

    def _of_columns(self, batch: Batch) -> Collated:
        """Rebuilds a batch of one of Twinstep's datasets, without the rows of no weight."""
        columns = {name: each for name, each in batch.items() if name not in FLAGS}
        if self._trainer.training and "damaged" not in batch:
            return Collated(rebuilt(columns), len(batch["weight"]))
        rows = batch["weight"].nonzero().flatten().tolist()
        kept = {name: _rows_of(each, rows or [0]) for name, each in columns.items()}
        return Collated(rebuilt(kept), len(rows))

    def _transfer(self, hook: str, *arguments: Any) -> Any:
        datamodule = self._situation.datamodule
        if not overrides(datamodule, hook) or isinstance(datamodule, nn.Module):
            return self._call(hook, *arguments)
        # It has the trainer only for this long, since its loaders are sent to workers.
        own, datamodule.trainer = datamodule.trainer, self._trainer
        result = self._call(hook, *arguments, owner=datamodule)
        datamodule.trainer = own
        return result

    def _batch_hook(self, end: str, *arguments: Any) -> Any:
        hook = f"on_{HOOK_NAMES[self._trainer.stage]}_batch_{end}"
        return self._call(hook, *arguments, **self._loader_for(getattr(self.module, hook)))

    def _loader_for(self, method: Any) -> dict[str, int]:
        """Returns the argument `dataloader_idx`, for a step or a hook that takes it."""
        if self._trainer.training:
            return {}
        names = _parameters(method)
        if "dataloader_idx" in names:
            return {"dataloader_idx": self._logs.loader or 0}
        if self._logs.loader is not None:
            raise UsageError(
                f"The data has several loaders, so {method.__name__} needs the argument "
                "dataloader_idx."
            )
        return {}

    def call(self, method: str, batch: Batch, knobs: Knobs) -> Any:
        if method == IDLE:
            return None
        if method != "__call__" or not hasattr(self, "batch"):
            raise Unsupported("Calling a LightningModule's method with (batch, knobs)")
        with self._call.assignments_in_place():
            self.output = self.step(self.batch, self.number)
        nothing, loss = torch.zeros_like(batch["weight"]), None
        if self._trainer.training:
            self._loss, self.output = self.loss_and_rest(self.output)
            loss = None if self._loss is None else self._loss.reshape(()).float()
        return {"loss": Ratio(nothing, nothing) if loss is None else loss}

    def step(self, batch: Any, number: Any) -> Any:
        """Calls the module's step of the present stage."""
        stage = self._trainer.stage
        step = getattr(self.module, f"{'training' if stage == 'fit' else HOOK_NAMES[stage]}_step")
        return step(batch, *[number] * _takes_number(step), **self._loader_for(step))

    def loss_and_rest(self, output: Any) -> tuple[torch.Tensor | None, dict[str, Any] | None]:
        """Checks what `training_step` returned. Returns its loss, and what the hooks get."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if output is None:
            if self._trainer.world_size > 1:
                raise Unsupported("Returning None from training_step on several devices")
            return None, None
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError(
                "training_step should return one loss as a tensor, a dictionary with it under "
                "'loss', or None."
            )
        if not loss.requires_grad:
            raise UsageError("The loss of training_step does not depend on any trained parameter.")
        return loss, {**(output if isinstance(output, Mapping) else {}), "loss": loss.detach()}

    def accept(self, output: dict[str, Any] | None) -> None:
        """Takes the result of a `training_step` that was run elsewhere."""
        self.output, self._loss = output, None if output is None else output["loss"]

    def before_backward(self) -> None:
        if self._course.optimizer and self._course.is_first_microbatch:
            self._call("on_before_zero_grad", self._course.optimizer.native)
        self._call("on_before_backward", self._loss)
        self._passes += 1
        where = "between the forward and the backward pass"
        self._call.refuse_lost_changes(where, only_frozen=self._passes > _CHECKED_PASSES)

    def after_backward(self, gain: Any, last: bool) -> None:
        self._is_last = last
        if self._loss is not None and self._call.has("on_after_backward"):
            with self._gradients_of_mean_loss(gain):
                self._call("on_after_backward")
        if last and self._call.has("on_before_optimizer_step"):
            with self._gradients_of_mean_loss(gain):
                self._call("on_before_optimizer_step", self._trainer.optimizers[0])

    @contextlib.contextmanager
    def _gradients_of_mean_loss(self, gain: Any) -> Iterator[None]:
        def scale(factor: Any) -> None:
            found = [p.grad for p in self.module.parameters() if p.grad is not None]
            if found:
                internals.scale_each(list(map(internals.local, found)), factor)

        scale(1 / (factor := gain * self._course.place.size))
        yield
        scale(factor)

    def _optimizer_step(self) -> None:
        losses = [self._loss]

        def closure() -> Any:
            if not losses:
                raise Unsupported("An optimizer that evaluates the loss again, as LBFGS does,")
            return losses.pop()

        optimizer = self._trainer.optimizers[0]
        self._call("optimizer_step", self._trainer.current_epoch, self.number, optimizer, closure)

    def after_batch(self) -> None:
        is_update = self._trainer.training and self._is_last
        if is_update:
            self._course.after_update()
        self._batch_hook("end", self.output, self.batch, self.number)
        if is_update:
            self.module.zero_grad()
        if self._trainer.predicting and self._logs.batch[1]:
            self._course.predictions.append(on_host(self.output))
        self._logs.batch = self.batch = self.output = self._loss = None
        self._undo.close()


def _rows_of(column: Any, rows: list[int]) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _is_tally(layer: nn.Module, value: Any) -> bool:
    """Accepts what a filler must not add to in training. Counters stay alike on all ranks."""
    return isinstance(layer, Metric) or isinstance(value, list)


def _takes_number(step: Any) -> bool:
    arguments = [each for name, each in _parameters(step).items() if name != "dataloader_idx"]
    return len(arguments) > 1 or any(each.kind is each.VAR_POSITIONAL for each in arguments)


def _parameters(method: Any) -> dict[str, inspect.Parameter]:
    return _of_function(getattr(method, "__func__", method), inspect.ismethod(method))


@functools.cache
def _of_function(function: Any, is_bound: bool) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(function).parameters.items())[is_bound:])
