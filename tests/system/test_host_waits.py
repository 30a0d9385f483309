"""No torch twin makes the host wait for the device.

The meta device stands in for a GPU. Its tensors have no values, so whatever would read one back
raises, and every tensor that is on the CPU instead can be told apart.
"""

import contextlib
import functools
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from twinstep.config.composer import Composer
from twinstep.planning.assumptions import Assumed
from twinstep_lightning import internals
from twinstep_lightning.trainer import as_tensor
from twinstep_lightning.tuning import speed_up
from twinstep_lightning.twin import Twin

pytestmark = pytest.mark.system
aten = torch.ops.aten

LPIPS = "model.lpips={widths:[4,4,4,4,4]}"
CASES = {
    "mae_resnet": "+experiment=mae_resnet",
    "splice": "+experiment=splice",
    "splice_transformer": "+experiment=splice model=splice_transformer model={context:80,width:8}",
    "unitok": f"+experiment=unitok {LPIPS} dataset.image_size=48 model.discriminator.patch=7",
    "infinity": "+experiment=infinity dataset.image_size=64 model.depth=1",
    "infinity_tokenizer": f"+experiment=infinity_tokenizer {LPIPS}",
    "merlot_reserve": "+experiment=merlot_reserve",
}


class Copies(TorchFunctionMode):
    """Notes the calls that send host data to a GPU, which the meta device does without a copy."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor):
            self.note(func.__name__)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(each, list | range | np.ndarray) for each in index):
                self.note("an index from the host")
        return func(*args, **(kwargs or {}))


class Operators(internals.OperatorWatcher):
    """Notes the operators that touch a CPU tensor, or that count a mask's elements on a GPU."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def saw(self, operator, args, kwargs, result, tensors):
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        # Activation checkpointing makes an empty tensor on the CPU, which is harmless.
        if any(each.is_cpu and each.numel() for each in (*given, *tensors)):
            self.note(f"{operator} with a CPU tensor")
        indices = args[1] if operator in (aten.index_put, aten.index_put_) else ()
        if any(each is not None and each.dtype == torch.bool for each in indices):
            self.note("assignment through a mask")


def waits_in(function):
    """Lists each place at which `function` would wait. It stops at the first that reads a value."""
    waits = []

    def note(what, frames=None):
        places = [f"{each.filename}:{each.lineno}" for each in frames or traceback.extract_stack()]
        ours = [each for each in places if "/twinstep_" in each and "internals.py" not in each]
        waits.append(f"{what} at {(ours or places)[-1]}")

    try:
        with Copies(note), Operators(note):
            function()
    except (RuntimeError, NotImplementedError, TypeError) as error:
        note(repr(error), traceback.extract_tb(error.__traceback__))
    return waits


@pytest.fixture(autouse=True)
def _without_autocast(monkeypatch):
    """Autocast refuses the meta device, even when it is only being turned off."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())


def training_passes(overrides):
    """Returns a function that runs the last phase's updates, which are all of them, on meta."""
    config = Composer().config([*overrides.split(), "backend=lightning"])
    experiment = Assumed(config, False, {})
    facts, example = experiment.outline
    twin = Twin(functools.partial(experiment.model.torch, facts), config.backend, empty=True)
    speed_up(twin, alone=True)
    twin.to("meta")

    rows, optimization = config.schedule.batch_size, experiment.optimization
    columns = {name: as_tensor(np.asarray(each)) for name, each in example.items()}
    batch = {
        name: torch.empty(rows, *each.shape[1:], dtype=each.dtype, device="meta")
        for name, each in (columns | {"weight": torch.ones(1)}).items()
    }
    batch = {name: t.float() if t.is_floating_point() else t for name, t in batch.items()}
    plan = experiment.timeline.at(experiment.timeline.steps - 1)
    knobs = {name: torch.empty((), device="meta") for name in plan.knobs}
    stage = optimization.stages[plan.phase.name]
    assert set(stage.active) == set(optimization.updates)
    twin.set_mode(stage.frozen)

    def run():
        for update in stage.active:
            trained = set(optimization.trained(update, stage))
            for name, parameter in twin.model.named_parameters():
                parameter.requires_grad_(name in trained)
            totals, carried = twin(optimization.updates[update].method, batch, knobs, stage.active)
            totals["loss"][0].backward()
            batch.update({name: each.detach() for name, each in carried.items()})

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_twins_training_passes_never_wait(case):
    assert waits_in(training_passes(CASES[case])) == []


PLANTED = {
    "new_tensor": lambda x: x * x.new_tensor([1.0]),
    "tensor": lambda x: x * torch.tensor([1.0], device=x.device),
    "copy": lambda x: x * torch.from_numpy(np.ones(1, np.float32)).to(x.device),
    "stray": lambda x: x * torch.ones(()),
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "mask": lambda x: x * x[x > 0].sum(),
    "assignment": lambda x: x.index_put((x > 0,), x.sum()),
    "list": lambda x: x * x[[0]],
    "one_hot": lambda x: x * F.one_hot(x.long()).sum(),
    "repeats": lambda x: x * x.ravel().repeat_interleave(x.ravel().long()).sum(),
    "backward": lambda x: x.register_hook(lambda slope: slope * slope.sum().item()) and x,
}


@pytest.mark.parametrize("planted", PLANTED)
def test_a_planted_wait_is_caught(planted, monkeypatch):
    from twinstep_zoo.splice.torch_twin import Cnn

    logits = Cnn.logits
    monkeypatch.setattr(Cnn, "logits", lambda self, x: PLANTED[planted](logits(self, x)))
    small = "model={kernel_sizes:[3],dilations:[1],context:4}"
    waits = waits_in(training_passes(f"{CASES['splice']} {small}"))
    print(waits[0])
    assert waits
