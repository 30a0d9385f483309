"""Finds the checkpoint that a run continues from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.ranks import World
from twinstep.contracts.tensors import Tensors, strip_prefix
from twinstep.errors import UsageError
from twinstep.runs.checkpoint_files import Checkpoint
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder
from twinstep.training.stored_optimizers import check_same_optimizers

_START_ANEW = "Start a new run with init_from=."


@dataclass(frozen=True)
class Start:
    """Holds the step and the state that an attempt begins with."""

    step: int
    state: Tensors
    metric_state: dict[str, Any] = field(default_factory=dict)
    """Holds the host's part of the state: sums not yet logged, and counts of skipped updates."""
    logged_until: int = 0
    """Holds the step of the last line that the metrics file had when the state was saved."""
    position: Any = None
    """Holds what the stream of batches said of its position."""
    steering: dict[str, Any] = field(default_factory=dict)
    """Holds the callbacks' states, and the decisions that the run has followed."""


def find_checkpoint(
    run: RunFolder, world: World, gather: Callable[[Any], list[Any]]
) -> Checkpoint | None:
    """Returns the newest undamaged checkpoint. The ranks share the work of checking it."""
    state, store = run.state(), FolderStore(run, world)
    found = store.all()
    if rewind := state.rewind_to:
        found = {step: each for step, each in found.items() if step == rewind}
    for step, checkpoint in found.items():
        damage = next(filter(None, gather(checkpoint.damage(world.rank, world.size))), None)
        if not damage:
            return checkpoint
        terminal.warn(f"The checkpoint at step {step} is damaged, and is passed over: {damage}.")
    if found or state.checkpoint:
        raise UsageError(
            f"{run} had reached step {state.checkpoint}, but no readable checkpoint is in "
            f"{store.describe()}. Restore one, or add run.fresh=true to start "
            "again in a new folder."
        )
    return None


def set_aside_later_steps(run: RunFolder, step: int) -> None:
    """Sets aside whatever lies beyond the step that the run continues from."""
    state, store = run.state(), FolderStore(run)
    store.clear_staging()
    if max(state.checkpoint, *store.all(), 0) > step:
        terminal.say(f"What came after step {step} is set aside in {store.set_aside(after=step)}")
    with run.editing() as state:
        state.rewind_to, state.checkpoint = None, step


def restored_state(
    checkpoint: Checkpoint, config: Config, module_spec: ModuleSpec, optimization: OptimizationPlan
) -> Start:
    manifest, state = checkpoint.manifest(), checkpoint.state()
    subject = f"The weights saved at step {manifest['step']}"
    module_spec.check_fit(strip_prefix("model", state), subject, optimization.fixed)
    for update, rule in config.optimizer.rules.items():
        if (before := manifest["optimizers"].get(update, rule.name)) != rule.name:
            raise UsageError(
                f"The checkpoint holds the state of {before}, which {rule.name} cannot continue. "
                + _START_ANEW
            )
    stateful = (key.partition("/")[2] for key in strip_prefix("optimizer", state))
    names = {name: name for name in stateful}
    check_same_optimizers(manifest, optimization, names, "The checkpoint", _START_ANEW)
    rest = manifest["tally"], manifest.get("logged_until", 0), manifest.get("position")
    return Start(manifest["step"], state, *rest, manifest.get("steering", {}))
