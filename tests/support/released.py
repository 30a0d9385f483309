"""What a release promises, as data: its names, its `_target_`s, and its presets' folders and order.

Run this file at a release's commit to record them: `python tests/support/released.py FOLDER`.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import runpy
import sys
from pathlib import Path

from twinstep.config.serialization import flatten, to_dict
from twinstep.data.batches import Share, TrainBatches, steps_per_epoch
from twinstep.experiment.stages import Experiment
from twinstep.jobs.trials import make_trial
from twinstep.planning.assumptions import LenientComposer

CHECKOUT = Path(__file__).resolve().parents[2]
PRESETS = sorted(path.stem for path in CHECKOUT.glob("conf/experiment/*.yaml"))
SYSTEMS = "mae_resnet", "splice", "unitok", "infinity", "merlot_reserve"


def imported(dotted):
    """What `from MODULE import NAME` gives."""
    module, _, name = dotted.rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)


def trial_of(preset, backend="jax"):
    overrides = [f"+experiment={preset}", f"backend={backend}"]
    return make_trial(LenientComposer(), overrides, inputs_here=False)


def folders(preset):
    return {name: trial_of(preset, name).run.path.name for name in ("jax", "lightning")}


@dataclasses.dataclass
class Indices:
    """A source whose examples are their own indices, in the order of the one that it wraps."""

    source: object

    def __len__(self):
        return len(self.source)

    def __getattr__(self, name):
        return getattr(self.source, name)

    def read(self, indices, draws):
        return {"index": indices}


def first_indices(source, batch_size, seed=0):
    """The first eight of the first two batches, and of the second epoch's first."""
    batches = TrainBatches(Indices(source), lambda batch, _: batch, Share(batch_size), seed, 0)
    steps = 0, 1, steps_per_epoch(source, batch_size)
    return [batches[step]["index"][:8].tolist() for step in steps]


def order(preset):
    """A system's small preset reads its own data. The others' may be absent, so a range does."""
    config = trial_of(preset).config
    source = range(config.declared.examples or 5000)
    if preset in SYSTEMS:
        source = Experiment(trial_of(preset, "lightning").config).data.train
    return first_indices(source, config.schedule.batch_size, config.seed)


def arguments(function):
    """Each argument's name, with `*` if it is keyword-only and `=` if it is optional."""
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in found
        if each.kind not in variadic
    ]


def interface(value):
    """The arguments of a function, or of a class and of each public member that is ours."""
    if inspect.isfunction(value):
        return {"": arguments(value)}
    if not inspect.isclass(value) or not value.__module__.startswith("twinstep"):
        return {}
    ours = [each for each in value.__mro__ if each.__module__.startswith("twinstep")]
    names = sorted({name for each in ours for name in vars(each) if not name.startswith("_")})
    members = {name: getattr(value, name) for name in names}
    return {"": arguments(value)} | {
        name: arguments(each) if callable(each) else [] for name, each in members.items()
    }


def _names():
    public = runpy.run_path(str(CHECKOUT / "docs/make_reference.py"))["MODULES"]
    names = {f"{each}.{name}" for each in public for name in importlib.import_module(each).__all__}
    for page in (*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")):
        names |= set(re.findall(r"\btwinstep\w*(?:\.\w+)+", page.read_text()))
    for folder in ("docs/tutorial", "tests/support/project", "experiments"):
        for path in (CHECKOUT / folder).rglob("*.py"):
            names |= set(_names_used(ast.parse(path.read_text())))
    return sorted(name for name in names if not name.endswith(".py"))


def _names_used(tree):
    """What is imported from Twinstep's core and backends, and what is taken from their modules."""
    found = {
        each.asname or each.name: f"{node.module}.{each.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and re.match(r"twinstep(?!_zoo)", node.module)
        for each in node.names
    }
    yield from found.values()
    for node in ast.walk(tree):
        owner = isinstance(node, ast.Attribute) and found.get(getattr(node.value, "id", ""))
        if owner and inspect.ismodule(imported(owner)):
            yield f"{owner}.{node.attr}"


def _targets():
    """Those that a config can name, and their modules' own names, which `convert` stores."""
    texts = (path.read_text() for path in CHECKOUT.glob("conf/**/*.yaml"))
    named = {each for text in texts for each in re.findall(r"_target_: (twinstep[\w.]+)", text)}
    for preset in PRESETS:
        stored = flatten(to_dict(trial_of(preset).config))
        named |= {value for key, value in stored.items() if key.endswith("_target_")}
    return sorted(named | {f"{each.__module__}.{each.__name__}" for each in map(imported, named)})


def _write(path, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    folder.mkdir()
    _write(folder / "names.json", {name: interface(imported(name)) for name in _names()})
    _write(folder / "targets.json", {name: arguments(imported(name)) for name in _targets()})
    presets = {name: {"folders": folders(name), "order": order(name)} for name in PRESETS}
    _write(folder / "presets.json", presets)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
