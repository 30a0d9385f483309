"""Takes a `LightningModule` through a run: its epochs, its evaluations and its schedulers."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from twinstep.contracts.data import Place
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.hooks import Situation
from twinstep.contracts.seeding import seed_host_generators
from twinstep.contracts.tensors import Tensors, strip_prefix
from twinstep.data.augmentation import reachable
from twinstep.errors import Unsupported, listing
from twinstep_lightning.lightning_module import saving
from twinstep_lightning.lightning_module.attributes import Attributes
from twinstep_lightning.lightning_module.calls import Caller
from twinstep_lightning.lightning_module.logs import loader_of
from twinstep_lightning.lightning_module.optimizer import OwnOptimizer, missing_monitor
from twinstep_lightning.lightning_module.predictions import write_predictions
from twinstep_lightning.lightning_module.refusals import refuse_epoch_schedulers
from twinstep_lightning.lightning_module.trainer import StandIn
from twinstep_lightning.sharding import fill

HOOK_NAMES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


class Course:
    """Implements `Hooks`, in the order in which `Trainer.fit` calls a module's own."""

    place: Place

    def __init__(self, module: Any, trainer: StandIn, situation: Situation) -> None:
        self.module, self.trainer, self.situation = module, trainer, situation
        self.call, self.attributes, self.logs = Caller(module), Attributes(module), trainer.logs
        self.optimizer: OwnOptimizer | None = None
        self.predictions: list[Any] = []
        self.is_in_epoch = False
        self._number = self._first_number = 0
        if situation.card:
            saving.load_card(self, situation.card)

    def adopt(self, optimizer: OwnOptimizer) -> None:
        if not self.situation.ends_epochs:
            refuse_epoch_schedulers(optimizer.schedulers)
        self.optimizer = optimizer
        self.trainer.strategy.optimizers.append(optimizer.native)
        self.trainer.lr_scheduler_configs = optimizer.schedulers

    def start(self, twin: Any, device: torch.device, stored: Tensors, trains: bool) -> None:
        self._twin, self.device = twin, device
        self.module.to(device)  # This moves the metrics' states, and sets `module.device`.
        self.trainer.strategy.connect(device)
        self.call.connect(twin, self.trainer.strategy)
        self._tensors = self._present_tensors()
        self.attributes.mark()
        if not trains:
            return
        self._seed("start")
        self.call("on_fit_start")
        self.call("on_train_start")
        self._refuse_new_tensors()
        self.attributes.mark()
        if saved := strip_prefix("host", stored):
            # The hooks above belong to step 0, so what they did to the state is undone.
            weights = strip_prefix("model", stored)
            for name, tensor in self.module.state_dict(keep_vars=True).items():
                if name in weights:
                    fill(tensor, weights[name])
            saving.load(self, saved)

    def _present_tensors(self) -> dict[str, int | None]:
        """Identifies each parameter, and names each buffer, which a layer may replace."""
        found = self.module.state_dict(keep_vars=True).items()
        return {
            name: id(each) if isinstance(each, torch.nn.Parameter) else None
            for name, each in found
            if isinstance(each, torch.Tensor)
        }

    def _refuse_new_tensors(self) -> None:
        if odd := sorted({n for n, _ in self._present_tensors().items() ^ self._tensors.items()}):
            raise Unsupported(
                f"Creating, replacing or removing {listing(odd, 3)} after setup",
                "No checkpoint would hold it. Create it in __init__ or setup, and fill it later.",
            )

    def _seed(self, *moment: object) -> None:
        """Seeds the hooks between steps alike on all ranks, since they may draw new weights."""
        seed_host_generators(seed := stable_hash(self.situation.seed, "hooks", *moment))
        torch.manual_seed(seed)

    def begin_step(self, step: int, place: Place) -> None:
        trainer, self.place = self.trainer, place
        trainer.global_step, trainer.current_epoch = step, place.epoch
        trainer.is_last_batch = place.last
        self._number = self._first_number = place.number * self.situation.backend.microbatches
        if not self.is_in_epoch:
            self.is_in_epoch = True
            self._seed("begin", step)
            self._between_epochs("on_train_epoch_start")

    def next_batch_number(self) -> int:
        self._number += 1
        return self._number - 1

    @property
    def is_first_microbatch(self) -> bool:
        return self._number == self._first_number + 1

    def after_update(self) -> None:
        self.trainer.global_step += 1
        self._step_schedulers("step", on_plateau=False)
        if self.place.last:
            self._step_schedulers("epoch", on_plateau=False)

    def end_step(self, last: bool, log: bool) -> dict[str, float]:
        found: dict[str, float] = {}
        self._step_schedulers("step", on_plateau=True)
        if self.place.last or last:
            found = self._end_epoch()
        if last:
            self._finish()
        if log:
            found |= self.logs.reduced("steps") | self._rates()
            self.logs.clear("steps")
        return found

    def _end_epoch(self) -> dict[str, float]:
        self._seed("end", self.trainer.global_step)
        self.logs.reduced("epoch")  # The hook may look at `callback_metrics`.
        self._between_epochs("on_train_epoch_end")
        found = self.logs.reduced("epoch")
        self.logs.clear("epoch")
        if self.place.last:
            self._step_schedulers("epoch", on_plateau=True)
        self.is_in_epoch = False
        return found

    def _finish(self) -> None:
        self.trainer.current_epoch += 1
        self.call("on_train_end")
        self.call("on_fit_end")
        self.tear_down()

    def tear_down(self) -> None:
        for owner in (self.situation.datamodule, self.module):
            if hasattr(owner, "teardown"):
                owner.teardown(stage=self.situation.stage)
        self.trainer.flush()

    def _between_epochs(self, hook: str) -> None:
        """Calls a hook, and refuses the changes that would not reach the training."""
        if not self.call.has(hook):
            return
        data, learning = self._settings_of_data(), self._requiring_grad()
        self.call(hook)
        self._refuse_new_tensors()
        after = self._settings_of_data()
        if changed := next((key for key, each in data.items() if after.get(key) != each), None):
            raise Unsupported(
                f"Changing the data's {changed[1]} in {hook}",
                "Give the dataset a method set_epoch(epoch), which every worker calls.",
            )
        if not self.optimizer and learning != self._requiring_grad():
            raise Unsupported(
                f"Freezing or unfreezing in {hook}, without the module's own optimizer,",
                "Use schedule.phases.",
            )

    def _settings_of_data(self) -> dict[tuple[int, str], Any]:
        datamodule = self.situation.datamodule
        parts = [v for k, v in getattr(datamodule, "__dict__", {}).items() if "trainer" not in k]
        parts += [each for each in vars(self.module).values() if isinstance(each, Dataset)]
        datasets = (each for each in reachable(parts) if isinstance(each, Dataset))
        return {
            (id(owner), name): value
            for owner in (datamodule, *datasets)
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, int | float | str)
            and not ("epoch" in name and hasattr(owner, "set_epoch"))
        }

    def _requiring_grad(self) -> list[bool]:
        return [each.requires_grad for each in self.module.parameters()]

    def _step_schedulers(self, interval: str, on_plateau: bool) -> None:
        count = 1 + (self.place.number if interval == "step" else self.place.epoch)
        for config in self.optimizer.due(interval, count, on_plateau) if self.optimizer else ():
            value = self.logs.monitored(config.monitor) if on_plateau else None
            if on_plateau and value is None:
                missing_monitor(config, self.logs.latest)
            else:
                self.call("lr_scheduler_step", config.scheduler, value)

    def _rates(self) -> dict[str, float]:
        rates = self.optimizer.rates if self.optimizer else []
        return {f"lr_{number}" if number else "lr": float(lr) for number, lr in enumerate(rates)}

    @contextlib.contextmanager
    def evaluating(
        self, lasting: bool, batches: Sequence[int | None]
    ) -> Iterator[list[dict[str, float]]]:
        trainer, logs, found = self.trainer, self.logs, [dict[str, float]() for _ in batches]
        stage, latest = trainer.stage, (dict(logs.latest), dict(logs.sizes))
        trainer.stage = "validate" if stage == "fit" else stage
        trainer.num_val_batches = [each or float("inf") for each in batches]
        name, self._number, logs.is_evaluating = HOOK_NAMES[trainer.stage], 0, True
        self._seed("evaluation", trainer.global_step)
        with contextlib.nullcontext() if lasting else self.attributes.forgetting(self.device):
            with torch.no_grad():
                if stage == "fit":
                    self.call("on_validation_model_zero_grad")
                self._twin.set_mode(None)
                self.call(f"on_{name}_start")
                self.call(f"on_{name}_epoch_start")
                yield found
                logs.loader = None
                logs.reduced("evaluation")
                self.call(f"on_{name}_epoch_end")
                for key, value in logs.reduced("evaluation").items():
                    number, own = loader_of(key, len(found))
                    found[number][own] = value
                self.call(f"on_{name}_end")
            logs.clear("evaluation")
            self._twin.set_mode(frozenset())
            if self.call.has(f"on_{name}_model_train"):
                self.call(f"on_{name}_model_train")
        trainer.stage, logs.is_evaluating = stage, False
        if not lasting:
            logs.latest, logs.sizes = latest

    def begin_loader(self, number: int) -> None:
        self._number = 0
        self.logs.loader = number if len(self.trainer.num_val_batches) > 1 else None

    def write_predictions(self, output: Path) -> None:
        write_predictions(self.predictions, output)

    def card(self) -> dict[str, Any]:
        return saving.card(self)

    def saved(self) -> dict[str, torch.Tensor]:
        self._twin.set_mode(frozenset())  # The layers' modes are saved without the phase's.
        self.trainer.flush()
        self._refuse_new_tensors()
        return saving.saved(self)
