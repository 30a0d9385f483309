"""The state that an attempt starts from: a checkpoint, or initial values and `init_from`."""

import functools
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from twinstep import terminal
from twinstep.config.schema import ANCHOR, Config, InitConfig
from twinstep.errors import UsageError, listing
from twinstep.launch.world import World
from twinstep.model.definition import Definition
from twinstep.model.initial import initial_values
from twinstep.model.names import select
from twinstep.model.tensors import Shape, Tensors, filed, require_fit, under
from twinstep.runs.checkpoints import MANIFEST, Checkpoint, CheckpointStore
from twinstep.runs.folder import RunFolder
from twinstep.runs.weights import Weights, open_weights, readable_checkpoint
from twinstep.training.recipe import Inventory, Recipe

_log = logging.getLogger("twinstep")


@dataclass(frozen=True)
class Start:
    step: int
    state: Tensors
    tally: dict[str, Any] = field(default_factory=dict)
    """The host's part of the state: sums not yet logged, and counts of skipped updates."""


def find_checkpoint(
    run: RunFolder, world: World, gather: Callable[[Any], list[Any]]
) -> Checkpoint | None:
    """The newest whole checkpoint. The ranks share the work of checking it."""
    summary, store = run.summary(), CheckpointStore(run)
    found = store.all()
    if rewind := summary["rewind_to"]:
        found = {step: each for step, each in found.items() if step == rewind}
    for step, checkpoint in found.items():
        damage = next(filter(None, gather(checkpoint.damage(world.rank, world.size))), None)
        if not damage:
            return checkpoint
        terminal.warn(f"The checkpoint at step {step} is damaged, and is passed over: {damage}.")
    if found or summary["checkpoint"]:
        raise UsageError(
            f"{run} had reached step {summary['checkpoint']}, but no readable checkpoint is in "
            f"{terminal.pasteable(store.published)}. Restore one, or add run.fresh=true to start "
            "again in a new folder."
        )
    return None


def clear_the_way(run: RunFolder, step: int) -> None:
    """Sets aside whatever lies beyond the step that the run continues from."""
    summary, store = run.summary(), CheckpointStore(run)
    store.clear_staging()
    if max(summary["checkpoint"], *store.all(), 0) > step:
        aside = store.set_aside(after=step)
        if run.metrics_file.exists():
            shutil.copy(run.metrics_file, aside)
        terminal.say(f"What came after step {step} is set aside in {terminal.pasteable(aside)}")
    run.update(rewind_to=None, checkpoint=step)


def resumed(checkpoint: Checkpoint, config: Config, expected: dict[str, Shape]) -> Start:
    manifest, state = checkpoint.manifest(), checkpoint.state()
    require_fit(under("model", state), expected, f"The weights saved at step {manifest['step']}")
    for update, rule in config.optimizer.rules.items():
        if (before := manifest["optimizers"].get(update, rule.name)) != rule.name:
            raise UsageError(
                f"The checkpoint holds the state of {before}, which {rule.name} cannot continue. "
                "Start a new run with init_from=."
            )
    return Start(manifest["step"], state, manifest["tally"])


def fresh(config: Config, definition: Definition, inventory: Inventory, recipe: Recipe) -> Start:
    shapes = {name: s for name, s in inventory.parameters.items() if name not in recipe.fixed}
    weights = initial_values(definition, shapes, config.seed)
    stored, pretrained = stored_shapes(inventory, recipe), definition.initial_weights()
    require_fit(pretrained, {n: stored[n] for n in pretrained if n in stored}, "The first weights")
    weights |= pretrained
    moments: Tensors = {}
    if config.init_from:
        source = open_weights(config.init_from)
        adopt = functools.partial(definition.adopt, fresh=weights)
        borrowed = _borrowed(source, config.init, stored, adopt)
        weights |= borrowed
        if config.init.moments:
            moments = _moments(source, config.init, recipe, borrowed)
    return Start(0, filed("model", weights) | moments)


def stored_shapes(inventory: Inventory, recipe: Recipe) -> dict[str, Shape]:
    shapes = inventory.parameters | inventory.statistics
    return {name: shape for name, shape in shapes.items() if name not in recipe.fixed}


def fixed_state(definition: Definition, inventory: Inventory, recipe: Recipe) -> Tensors:
    weights, shapes = definition.fixed_weights(), inventory.parameters | inventory.statistics
    require_fit(weights, {name: shapes[name] for name in recipe.fixed}, "The pretrained weights")
    return filed("model", weights)


def _borrowed(
    source: Weights, init: InitConfig, shapes: dict[str, Shape], adopt: Callable[[Tensors], Tensors]
) -> Tensors:
    tensors, described = source.choose("raw" if init.moments else init.weights, "init.weights")
    offered = adopt(_renamed(tensors, init.rename))
    skipped = select(shapes, init.skip, "init.skip")
    wanted = [name for name in shapes if name not in skipped]
    gaps = [f"missing: {name}" for name in wanted if name not in offered] + [
        f"mis-shaped: {name} is {offered[name].shape} there and {shapes[name]} here"
        for name in wanted
        if name in offered and offered[name].shape != shapes[name]
    ]
    unused = [name for name in offered if name not in shapes]
    if gaps:
        raise UsageError(
            "\n  ".join([f"init_from={source.origin} does not fit the model:", *gaps])
            + (f"\nIt has these instead: {listing(unused)}." if unused else "")
            + "\nName tensors that start fresh in init.skip=[…], or map names with init.rename."
        )
    terminal.say(
        f"Took {described}: {len(wanted)} tensors loaded, {len(skipped)} skipped, "
        f"{len(unused)} unused. The log names each."
    )
    for verdict, names in {"loaded": wanted, "skipped": sorted(skipped), "unused": unused}.items():
        for name in names:
            _log.info("init_from %s: %s", verdict, name)
    return {name: offered[name] for name in wanted}


def _moments(source: Weights, init: InitConfig, recipe: Recipe, borrowed: Tensors) -> Tensors:
    """The optimizer's state for the borrowed weights. Counts come too, as they date the moments."""
    checkpoint = _checkpoint_behind(source)
    before, state = checkpoint.manifest()["optimizers"], under("optimizer", checkpoint.state())
    slots = {key.partition("/")[0] for key in state} - {ANCHOR}
    taken, found = {}, set()
    for update in recipe.updates.values():
        if (name := before.get(update.name, update.rule.name)) != update.rule.name:
            raise UsageError(
                f"init.moments=true, but {source.origin} holds the state of {name}, which "
                f"{update.rule.name} cannot continue. Use that optimizer, or init.moments=false."
            )
    for there, here in _new_names(source.raw, init.rename).items():
        # A tensor that the model adapted to another shape starts with no moments.
        if here in borrowed and borrowed[here].shape == source.raw[there].shape:
            for slot in (each for each in slots if f"{each}/{there}" in state):
                taken[f"optimizer/{slot}/{here}"] = state[f"{slot}/{there}"]
                found.add(here)
    terminal.say(f"Took the optimizer's state for {len(found)} of them.")
    return taken


def _checkpoint_behind(source: Weights) -> Checkpoint:
    """A run's own export, which is what `needs://` names, stands for the checkpoint of its step."""
    if (source.path / MANIFEST).is_file():
        return Checkpoint(source.path)
    if (run := RunFolder(source.path.parent)).exists() and source.path == run.export:
        return readable_checkpoint(run, source.card["step"])
    raise UsageError(
        f"init.moments=true, but {source.origin} holds only weights. Name a run or one of its "
        "checkpoints in init_from, or use init.moments=false."
    )


def _renamed(tensors: Tensors, prefixes: dict[str, str]) -> Tensors:
    return {new: tensors[old] for old, new in _new_names(tensors, prefixes).items()}


def _new_names(tensors: Tensors, prefixes: dict[str, str]) -> dict[str, str]:
    names = {name: name for name in tensors}
    for old, new in prefixes.items():
        for name in select(tensors, [old.rstrip(".")], "init.rename"):
            if not name.startswith(old):
                raise UsageError(f"init.rename takes prefixes, and {old!r} is a pattern.")
            names[name] = (new + name.removeprefix(old)).lstrip(".")
    if len(set(names.values())) < len(names):
        raise UsageError("init.rename gives two tensors the same name.")
    return names
