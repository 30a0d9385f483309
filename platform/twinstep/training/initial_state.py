"""Builds the state at step 0, from initial values, pretrained weights and `init_from`."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config, InitConfig
from twinstep.config.stored import targets
from twinstep.contracts.backend import backend_module, home_of_twin
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.optimizer_config import ANCHOR
from twinstep.contracts.tensors import Shape, Tensors, require_fit, strip_prefix, with_prefix
from twinstep.errors import UsageError, listing
from twinstep.host import packages
from twinstep.model.initial import initial_values
from twinstep.model.names import select
from twinstep.runs.checkpoint_files import MANIFEST, Checkpoint
from twinstep.runs.folder import RunFolder
from twinstep.runs.weights import Weights, open_weights, readable_checkpoint
from twinstep.training.stored_optimizers import check_same_optimizers

_log = logging.getLogger("twinstep")
_COMPILED = "_orig_mod."


def fresh_state(
    config: Config,
    definition: Definition,
    facts: Facts,
    module_spec: ModuleSpec,
    optimization: OptimizationPlan,
) -> Tensors:
    shapes = {
        name: s for name, s in module_spec.parameters.items() if name not in optimization.fixed
    }
    weights = initial_values(definition, shapes, config.seed)
    stored, pretrained = module_spec.stored_shapes(optimization.fixed), definition.initial_weights()
    require_fit(
        pretrained, {n: stored[n] for n in pretrained if n in stored}, "The initial weights"
    )
    weights |= pretrained
    moments: Tensors = {}
    if config.init_from:
        source = open_weights(config.init_from)
        adopt = functools.partial(definition.adopt, fresh=weights)
        borrowed = _borrowed(source, config.init, stored, module_spec.optional, adopt)
        weights |= borrowed
        if "facts" in source.card:
            definition.check_origin(source.card, facts)
        _warn_of_lost_draws(config, definition, facts, source)
        if config.init.moments:
            moments = _moments(source, config.init, optimization, borrowed)
    return with_prefix("model", weights) | moments


def fixed_state(
    definition: Definition, module_spec: ModuleSpec, optimization: OptimizationPlan
) -> Tensors:
    weights, shapes = definition.fixed_weights(), module_spec.shapes
    require_fit(
        weights, {name: shapes[name] for name in optimization.fixed}, "The pretrained weights"
    )
    return with_prefix("model", weights)


def _borrowed(
    source: Weights,
    init: InitConfig,
    shapes: dict[str, Shape],
    optional: frozenset[str],
    adopt: Callable[[Tensors], Tensors],
) -> Tensors:
    tensors, described = source.choose("raw" if init.moments else init.weights, "init.weights")
    offered = adopt(_as_compiled(_renamed(tensors, init.rename), shapes))
    skipped = select(shapes, init.skip, "init.skip")
    skipped |= optional.intersection(shapes).difference(offered)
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
            + _advice_on_prefix(offered, wanted)
        )
    terminal.say(
        f"Took {described}: {len(wanted)} tensors loaded, {len(skipped)} skipped, "
        f"{len(unused)} unused. The log names each."
    )
    for outcome, names in {"loaded": wanted, "skipped": sorted(skipped), "unused": unused}.items():
        for name in names:
            _log.info("init_from %s: %s", outcome, name)
    return {name: offered[name] for name in wanted}


def _as_compiled(offered: Tensors, names: Iterable[str]) -> Tensors:
    """Matches names with the model's, whichever side has the `_orig_mod.` of `torch.compile`."""
    own = {name.replace(_COMPILED, ""): name for name in names}
    return {own.get(name.replace(_COMPILED, ""), name): each for name, each in offered.items()}


def _advice_on_prefix(offered: Tensors, wanted: Sequence[str]) -> str:
    """Finds the prefix of a wrapper, such as a LightningModule's `net.`, that hides every name."""
    for prefix in (n.removesuffix(wanted[0]) for n in offered if n.endswith(f".{wanted[0]}")):
        if all(prefix + name in offered for name in wanted):
            return f"\nEvery name is there under {prefix} Add \"init.rename={{{prefix[:-1]}:''}}\""
    return ""


def _warn_of_lost_draws(
    config: Config, definition: Definition, facts: Facts, source: Weights
) -> None:
    seed = source.card.get("seed", config.seed)
    named = [config.model.target, *targets(config.model.settings)]
    if seed == config.seed or all(map(packages.is_own, named)):
        return
    unsaved = backend_module(home_of_twin(definition, config.backend), "modules").unsaved_arrays
    then, now = (unsaved(definition, facts, each) for each in (seed, config.seed))
    if lost := [n for n, a in then.items() if not np.array_equal(a, now.get(n, ()), True)]:
        terminal.warn(
            f"THE MODEL IS NOT THAT OF {source.origin}: {listing(lost)} is drawn at random and "
            f"not saved. Use seed={seed}, or hold it in a persistent buffer or an nnx.Variable."
        )


def _moments(
    source: Weights, init: InitConfig, optimization: OptimizationPlan, borrowed: Tensors
) -> Tensors:
    """Returns the optimizer's state for the borrowed weights.

    Step counts are included, since bias correction needs the age of the moments.
    """
    checkpoint = _checkpoint_behind(source)
    state = strip_prefix("optimizer", checkpoint.state())
    slots = {key.partition("/")[0] for key in state} - {ANCHOR}
    taken, found = {}, {}
    for there, here in _new_names(source.raw, init.rename).items():
        # A tensor that the model adapted to another shape starts with no moments.
        if here in borrowed and borrowed[here].shape == source.raw[there].shape:
            for slot in (each for each in slots if f"{each}/{there}" in state):
                taken[f"optimizer/{slot}/{here}"] = state[f"{slot}/{there}"]
                found[here] = there
    subject = f"init.moments=true, but {source.origin}"
    advice = "Use that optimizer, or init.moments=false."
    check_same_optimizers(checkpoint.manifest(), optimization, found, subject, advice)
    terminal.say(f"Took the optimizer's state for {len(found)} of them.")
    return taken


def _checkpoint_behind(source: Weights) -> Checkpoint:
    """Returns the checkpoint that the weights came from.

    A run's own export, which is what `needs://` names, stands for the checkpoint of its step.
    """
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
