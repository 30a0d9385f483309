"""Collects what a module gives to `self.log`, and reduces it over batches and ranks."""

import functools
import numbers
import re
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from twinstep.errors import Unsupported, UsageError
from twinstep_lightning import internals

_COMBINE: dict[str, Any] = {"mean": torch.add, "sum": torch.add, "max": torch.max, "min": torch.min}
_NAMES: dict[Any, str] = {
    **{name: name for name in _COMBINE},
    torch.mean: "mean",
    "avg": "mean",
    torch.sum: "sum",
    torch.max: "max",
    torch.min: "min",
    sum: "sum",
    max: "max",
    min: "min",
}
_TAKEN = ("loss", "grad_norm", "lr", "epoch", "examples", "skipped", "damaged", "loss_scale")
"""Lists the metrics of training that Twinstep logs itself."""

Sums = dict[str, tuple[str, Any, float]]
"""Holds, by name, a reduction, its running value and the weight behind that."""


def _add(sums: Sums, name: str, how: str, value: Any, weight: float) -> None:
    if name in sums:
        if sums[name][0] != how:
            raise UsageError(f"self.log({name!r}) is called with two different reduce_fx.")
        value, weight = _COMBINE[how](sums[name][1], value), sums[name][2] + weight
    sums[name] = how, value, weight


class Logs:
    """Holds three tables: the `steps` since the last line, the `epoch`, and an `evaluation`."""

    def __init__(self, module: Any, gather: Callable[[Any], list[Any]]) -> None:
        self._module, self._gather = module, gather
        self.sums: dict[str, Sums] = {"steps": {}, "epoch": {}, "evaluation": {}}
        self.metrics: dict[str, dict[str, str]] = {table: {} for table in self.sums}
        """Holds the attribute path of each logged `Metric`, by table and name."""
        self.latest: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        """Holds the examples behind those of `latest` that are still this rank's own."""
        self.is_evaluating = False
        self.batch: tuple[Any, int] | None = None
        """Holds the present batch and its number of examples."""
        self.loader: int | None = None
        """Holds the number of the present loader, while an evaluation goes through several."""

    @torch.compiler.disable
    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Takes Lightning's arguments. Every value is logged, and is reduced over all ranks."""
        if sync_dist_group is not None or enable_graph:
            raise Unsupported("self.log with sync_dist_group or enable_graph")
        if not (how := _NAMES.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)):
            raise Unsupported(f"self.log with reduce_fx={reduce_fx}", "Use mean, sum, max or min.")
        in_step = self.batch is not None and not self.is_evaluating
        on_step = in_step and on_step is not False
        on_epoch = not in_step or bool(on_epoch)
        if not (on_step or on_epoch):
            raise UsageError(f"self.log({name!r}) has neither on_step nor on_epoch.")
        forks = (on_step and on_epoch) or name in (("examples",) if self.is_evaluating else _TAKEN)
        table = "evaluation" if self.is_evaluating else "epoch"
        key, size = name + "_epoch" * forks, self.batch[1] if self.batch else 1
        if self.loader is not None and add_dataloader_idx:
            key += f"/dataloader_idx_{self.loader}"
        if isinstance(value, Metric):
            self._refuse_shared(name, key, value)
            self.metrics[table if on_epoch else "steps"][key] = self._path(name, value)
            if not on_step:
                return
            value, on_epoch, how = _last_of(name, value), False, "mean"
        value = _as_number(name, value)
        if size and on_step:
            _add(self.sums["steps"], name + "_step" * forks, how, *_weighted(how, value, size))
            for each in (name, f"{name}_step") if forks else (name,):
                self.latest[each], self.sizes[each] = value, size
        if size and on_epoch:
            if batch_size is None:
                batch_size = (
                    extract_batch_size(self.batch[0]) if self.batch and how == "mean" else 1
                )
            _add(self.sums[table], key, how, *_weighted(how, value, float(batch_size)))

    def _refuse_shared(self, name: str, key: str, metric: Metric) -> None:
        if self.loader is None:
            return
        path, count = self._path(name, metric), self.loader + 1
        users = [each for each, used in self.metrics["evaluation"].items() if used == path]
        if len({loader_of(each, count)[0] for each in (key, *users)}) > 1:
            raise UsageError(
                f"self.log({name!r}) logs self.{path} for several loaders, so their examples would "
                "be mixed. Give each loader a metric of its own, as in a ModuleList."
            )

    def _path(self, name: str, metric: Metric) -> str:
        if id(metric) not in self._paths:
            del self._paths  # A hook may have added it since.
        if id(metric) not in self._paths:
            raise UsageError(
                f"The metric in self.log({name!r}) must be an attribute of the module."
            )
        return self._paths[id(metric)]

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(each): path for path, each in self._module.named_modules()}

    def reduced(self, table: str) -> dict[str, float]:
        """Returns a table's results over all ranks, which must call this together."""
        own = {name: (how, float(v), weight) for name, (how, v, weight) in self.sums[table].items()}
        metrics = {} if table == "steps" else self.metrics[table]
        whole: Sums = {}
        for sums, theirs in self._gather((own, metrics)):
            if theirs != metrics:
                raise UsageError("A torchmetrics object must be logged on every rank, or on none.")
            for name, (how, value, weight) in sums.items():
                _add(whole, name, how, torch.tensor(value, dtype=torch.float64), weight)
        found = {n: float(v / w if how == "mean" else v) for n, (how, v, w) in whole.items()}
        for name, path in sorted(metrics.items()):
            found[name] = float(_as_number(name, self._module.get_submodule(path).compute()))
        for name, value in found.items() if table != "steps" else ():
            for each in {name, name.removesuffix("_epoch") if self._is_forked(name) else name}:
                self.latest[each] = value
                self.sizes.pop(each, None)
        return found

    def _is_forked(self, key: str) -> bool:
        name = key.removesuffix("_epoch")
        return name in _TAKEN or f"{name}_step" in self.latest

    def clear(self, table: str) -> None:
        """Empties a table. An epoch's end also resets the metrics that were logged in it."""
        self.sums[table] = {}
        for each in {"steps": (), "epoch": ("epoch", "steps")}.get(table, (table,)):
            for path in self.metrics[each].values():
                self._module.get_submodule(path).reset()
            self.metrics[each] = {}

    def monitored(self, name: str) -> float | None:
        """Returns the latest value of a name, which is the same on all ranks."""
        own = name in self.latest and (float(self.latest[name]), self.sizes.get(name, 0))
        if not (found := [each for each in self._gather(own) if each]):
            return None
        size = sum(size for _, size in found)
        return sum(value * n for value, n in found) / size if size else found[0][0]

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("sums", "metrics", "latest", "sizes")}

    def merge(self, other: dict[str, Any]) -> None:
        """Adds the sums that another rank saved."""
        for table, sums in other["sums"].items():
            for name, entry in sums.items():
                _add(self.sums[table], name, *entry)


class LogMethod:
    """Takes the place of a module's `log`. A copy or a pickle of the module gets Lightning's."""

    def __init__(self, logs: Logs, module: Any) -> None:
        self._logs, self._module = logs, module

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._logs.log(*arguments, **options)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._module).log, self._module)


def loader_of(key: str, count: int) -> tuple[int, str]:
    """Splits off the ending that names one of `count` loaders. Other keys go to the first."""
    found = re.fullmatch(r"(.+)/dataloader_idx_(\d+)", key)
    return (int(found[2]), found[1]) if found and int(found[2]) < count > 1 else (0, key)


def _weighted(how: str, value: torch.Tensor, weight: float) -> tuple[torch.Tensor, float]:
    return (value * weight if how == "mean" else value), weight


def _last_of(name: str, metric: Metric) -> Any:
    if (value := internals.last_value_of(metric)) is None:
        raise UsageError(
            f"self.log({name!r}) logs a metric on every step, but it has no value for this batch. "
            "Call the metric in the place of `update`, or pass on_step=False, on_epoch=True."
        )
    return value


def _as_number(name: str, value: Any) -> torch.Tensor:
    value = value.full_tensor() if isinstance(value, DTensor) else value
    is_single = isinstance(value, torch.Tensor) and value.numel() == 1
    if not (is_single or isinstance(value, numbers.Real)):
        found = f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)[:60]
        raise UsageError(f"self.log({name!r}) needs one number, and has {found}.")
    return torch.as_tensor(value, dtype=torch.float64).detach().reshape(()).clone()
