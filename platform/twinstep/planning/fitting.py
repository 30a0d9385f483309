"""Says whether a run fits a card, and searches for settings that would make it fit."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from twinstep.contracts.backend_config import BackendConfig
from twinstep.errors import UsageError
from twinstep.planning.assumptions import Assumed, Unknown
from twinstep.planning.cards import Card
from twinstep.planning.memory import peak_memory, static_memory
from twinstep.training.overview import warn_of_accumulation

_DEVICES_IN_A_NODE = 8
_ROOM_FOR_STATE = 0.7
"""Leaves the rest of a card to activations, which cannot shrink below one example's."""


def fit(experiment: Assumed, card: Card) -> dict[str, Any]:
    """Returns whether the run fits, and if not the `overrides` with which it would, or None."""
    settings = experiment.config.backend
    room = card.usable(settings.name)
    fits = peak_memory(experiment) <= room
    found = None if fits else _fitted(experiment, room)
    if found and found.config.backend.microbatches != settings.microbatches:
        warn_of_accumulation(found.config, found.model)
    changes = asdict(found.config.backend).items() - asdict(settings).items() if found else ()
    return {
        "card": card.name,
        "memory": card.memory,
        "usable": room,
        "fits": fits,
        "overrides": found and sorted(as_override(found.config.backend, k) for k, _ in changes),
        "peak_with_overrides": found and peak_memory(found),
    }


def _fitted(experiment: Assumed, room: int) -> Assumed | None:
    """Tries the devices that the run has before it tries more of them."""
    for settings in _layouts(experiment):
        spread = experiment.with_backend(settings)
        small = static_memory(spread) <= _ROOM_FOR_STATE * room
        if small and (found := _with_fewer_activations(spread, room)):
            return found
    return None


def _layouts(experiment: Assumed) -> Iterator[BackendConfig]:
    """Yields settings that leave less and less of the state on a device."""
    config, settings = experiment.config, experiment.config.backend
    yield settings
    sharded = replace(settings, sharding="fsdp", shards=None, reshard=True)
    if settings.total_devices > 1 and sharded != settings:
        yield (settings := sharded)
    if config.optimizer.ema is not None and not settings.ema_on_cpu:
        yield replace(settings, ema_on_cpu=True)
    while config.schedule.batch_size % (2 * sharded.total_devices) == 0:
        if 2 * sharded.devices <= _DEVICES_IN_A_NODE:
            sharded = replace(sharded, devices=2 * sharded.devices, processes=None, microbatches=1)
        else:
            sharded = replace(sharded, nodes=2 * sharded.nodes, microbatches=1)
        yield sharded


def _with_fewer_activations(experiment: Assumed, room: int) -> Assumed | None:
    """Tries recomputation first, since accumulation changes whatever spans a batch."""
    if peak_memory(experiment) > room:
        experiment = _recomputing(experiment)
    while (peak := peak_memory(experiment)) > room:
        settings, static = experiment.config.backend, static_memory(experiment)
        examples = experiment.config.schedule.batch_size // settings.total_devices
        needed = settings.microbatches * (peak - static) / (room - static)
        counts = [n for n in range(1, examples + 1) if n >= needed and examples % n == 0]
        if not counts:
            return None
        experiment = experiment.with_backend(replace(settings, microbatches=counts[0]))
    return experiment


def _recomputing(experiment: Assumed) -> Assumed:
    if (settings := experiment.config.backend).activation_checkpointing:
        return experiment
    recomputing = experiment.with_backend(replace(settings, activation_checkpointing=True))
    try:
        return min(experiment, recomputing, key=peak_memory)
    except (UsageError, Unknown):  # The model has no blocks, or none that can be recomputed.
        return experiment


def as_override(settings: BackendConfig, key: str) -> str:
    value = getattr(settings, key)
    return f"backend.{key}={'null' if value is None else str(value).lower()}"
