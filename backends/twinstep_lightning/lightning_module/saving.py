"""Puts a module's state on the host into checkpoints and exports, and takes it out again."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric

from twinstep import terminal
from twinstep.contracts.tensors import Tensors
from twinstep.errors import Unsupported
from twinstep.host import plain_data
from twinstep_lightning import internals

_LIGHTNINGS = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops")
_LONGEST_IN_CARD = 64
"""Gives the most bytes of an attribute that an export holds, which is enough for a number."""


class _Checkpoint(dict[str, Any]):
    """Is what `on_save_checkpoint` and `on_load_checkpoint` get, for entries of their own."""

    def __missing__(self, key: str) -> Any:
        if key in _LIGHTNINGS:
            raise Unsupported(f"A checkpoint hook's checkpoint[{key!r}]")
        raise KeyError(key)


def _own_entries(course: Any) -> dict[str, Any]:
    entries = _Checkpoint(
        epoch=course.trainer.current_epoch, global_step=course.trainer.global_step
    )
    course.module.on_save_checkpoint(entries)
    for key, value in entries.items():
        if plain_data.encoded(value) is None:
            raise Unsupported(
                f"Saving checkpoint[{key!r}], a {type(value).__name__},",
                "Store numbers, text, arrays and containers of them.",
            )
    return dict(entries)


def saved(course: Any) -> dict[str, torch.Tensor]:
    """Returns the bytes of every rank's state, by rank. All ranks must call it."""
    datamodule = course.situation.datamodule
    has_state = hasattr(datamodule, "state_dict") and not isinstance(datamodule, torch.nn.Module)
    state = {
        "entries": _own_entries(course),
        "is_in_epoch": course.is_in_epoch,
        "attributes": course.attributes.changed(),
        "logs": course.logs.state(),
        "optimizer": course.optimizer and course.optimizer.host_state(),
        "datamodule": datamodule.state_dict() if has_state else {},
    }
    if (content := plain_data.encoded(state)) is None:
        raise Unsupported("A scheduler's or datamodule's state_dict that is not plain data")
    contents = enumerate(course.trainer.strategy.gather(content))
    return {
        f"host/{n}": torch.frombuffer(bytearray(each), dtype=torch.uint8) for n, each in contents
    }


def load(course: Any, stored: Tensors) -> None:
    def read(rank: int) -> dict[str, Any]:
        return dict(plain_data.decoded(stored[str(rank)].read().tobytes(), course.device))

    rank, ranks = course.trainer.global_rank, course.trainer.world_size
    state = read(rank if rank < len(stored) else 0)
    course.is_in_epoch = state["is_in_epoch"]
    course.attributes.restore(state["attributes"], course.device)
    vars(course.logs).update(state["logs"])
    if course.optimizer:
        course.optimizer.load_host_state(state["optimizer"])
    if state["datamodule"]:
        course.situation.datamodule.load_state_dict(state["datamodule"])
    _give_entries(course, state["entries"])
    if rank >= len(stored):
        _forget_sums(course)
    for other in range(rank + ranks, len(stored), ranks):
        _take_over_sums(course, read(other))
    if ranks != len(stored) and course.is_in_epoch and rank == 0:
        terminal.warn(
            "The number of devices changes within an epoch. Logged sums and metrics carry over, "
            "but what the module collects in attributes of its own covers only part of it."
        )


def _give_entries(course: Any, entries: Mapping[str, Any]) -> None:
    course.trainer.current_epoch, course.trainer.global_step = (
        entries["epoch"],
        entries["global_step"],
    )
    course.module.on_load_checkpoint(_Checkpoint(entries))


def _epochs_metrics(course: Any) -> dict[str, Metric]:
    return {
        path: course.module.get_submodule(path) for path in course.logs.metrics["epoch"].values()
    }


def _forget_sums(course: Any) -> None:
    """Leaves rank 0's sums to rank 0, on a rank that the earlier attempt did not have."""
    course.logs.sums = {table: {} for table in course.logs.sums}
    for metric in _epochs_metrics(course).values():
        metric.reset()


def _take_over_sums(course: Any, other: dict[str, Any]) -> None:
    course.logs.merge(other["logs"])
    for path, metric in _epochs_metrics(course).items():
        found = {name: other["attributes"].get((path, name)) for name in metric.metric_state}
        states = {n: plain_data.decoded(v, course.device) for n, v in found.items() if v}
        # A metric that cannot be merged, such as a running maximum, keeps this rank's state.
        with contextlib.suppress(RuntimeError):
            metric.merge_state(internals.initial_state_of(metric) | states)


def card(course: Any) -> dict[str, Any]:
    """Describes the run and the module's own numbers, so that `eval` gives the same figures."""
    layers = dict(course.module.named_modules())
    small = {
        key: content
        for key, content in course.attributes.changed().items()
        if len(content) <= _LONGEST_IN_CARD and not isinstance(layers[key[0]], Metric)
    }
    return {
        "steps": course.situation.steps,
        "steps_per_epoch": course.situation.steps_per_epoch,
        "epoch": course.place.epoch,
        "state": plain_data.as_text({"entries": _own_entries(course), "attributes": small}),
    }


def load_card(course: Any, card: Mapping[str, Any]) -> None:
    state = plain_data.from_text(card["state"])
    course.attributes.restore(state["attributes"], torch.device("cpu"))
    _give_entries(course, state["entries"])
    course.trainer.current_epoch = card["epoch"]
