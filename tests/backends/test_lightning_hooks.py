"""A `LightningModule`'s hooks run as under a `Trainer`, or are refused by name."""

import lightning
import numpy as np
import pytest
import torch

from commands import assert_same, train
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep_lightning.lightning_module.optimizer import unpacked
from with_trainer import PROJECTS

system = pytest.mark.system
SHARDED = "backend.devices=2", "backend.sharding=fsdp"


def habit(name, *overrides, data="loading.weighted"):
    chosen = f"model._target_=habits.{name}", f"dataset._target_={data}", "schedule.steps=6"
    return [f"--config-dir={PROJECTS}", *chosen, "log.every=1", *overrides]


@system
@pytest.mark.parametrize("parts", [1, 2])
def test_hooks_come_in_the_trainers_order_with_its_numbers(parts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECTS)
    import habits
    import loading

    monkeypatch.setenv("HOOKS", str(tmp_path / "theirs"))
    loaders = loading.weighted()
    sampler = loaders[0].sampler
    microbatches = torch.utils.data.DataLoader(loaders[0].dataset, 4 // parts, sampler=sampler)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"max_epochs": 2, "accumulate_grad_batches": parts, "num_sanity_val_steps": 0}
    lightning.Trainer(**options, **quiet).fit(habits.Talkative(), microbatches, loaders[1])
    monkeypatch.setenv("HOOKS", str(tmp_path / "ours"))
    train(tmp_path / "run", *habit("Talkative", f"backend.microbatches={parts}"))
    ours, theirs = ((tmp_path / each).read_text().splitlines() for each in ("ours", "theirs"))
    assert ours == theirs


@pytest.mark.parametrize("model", ["habits.Small", "habits.build", "'habits.${vars.name}'"])
def test_a_module_and_its_data_bring_their_own_settings_however_they_are_named(model):
    lines = (
        f"model._target_={model}",
        "dataset._target_='${vars.data}'",
        "vars.data=loading.weighted",
    )
    config = Composer([PROJECTS]).config([*lines, *["vars.name=Small"] * ("$" in model)])
    found = config.backend.name, config.optimizer.name, config.schedule.batch_size
    assert found == ("lightning", "own", 0)


def test_every_form_of_configure_optimizers_is_read():
    sgd = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    decay = torch.optim.lr_scheduler.StepLR(sgd, 1)
    stepwise = {"scheduler": decay, "interval": "step", "frequency": 2}
    for form in (sgd, [sgd], (sgd,), ([sgd], []), {"optimizer": sgd}, [{"optimizer": sgd}]):
        assert unpacked(form) == (sgd, [])
    for entry, expected in ((decay, ("epoch", 1)), (stepwise, ("step", 2))):
        named = {"optimizer": sgd, "lr_scheduler": entry}
        for form in (([sgd], [entry]), [[sgd], entry], named, (named,)):
            found, (config,) = unpacked(form)
            assert (found, config.scheduler, config.interval, config.frequency) == (
                sgd,
                decay,
                *expected,
            )
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd)
    for form in (
        None,
        [],
        (sgd, decay),
        ([sgd], [plateau]),
        ([sgd], [stepwise | {"interval": "x"}]),
    ):
        with pytest.raises(UsageError):
            unpacked(form)


@system
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (habit("Manual"), "automatic_optimization=False is not supported"),
        (habit("OwnBackward"), "OwnBackward.backward is not supported"),
        (habit("Old"), "Old.validation_epoch_end is not supported"),
        (habit("WithCallback"), "configure_callbacks is not supported"),
        (habit("TwoOptimizers"), "returns 2 optimizers is not supported"),
        (habit("LineSearch"), "as LBFGS does"),
        (habit("Stopping"), "self.trainer.should_stop is not supported"),
        (habit("Saving"), "self.trainer.save_checkpoint is not supported"),
        (habit("Misnamed"), "Did you mean distinct?"),
        (habit("Teacher", *SHARDED), "sharded weight target"),
        (habit("LateLayer"), "after setup is not supported"),
        (habit("SamplingAlone", *SHARDED), "on only some ranks is not supported"),
        (habit("Small", "optimizer.lr=1e-3"), "optimizer.lr has no effect"),
        (habit("Small", "schedule=warmup_cosine"), "no effect on the model's own optimizer"),
        (habit("Small", "backend=jax", "debug=nan"), "Add backend=lightning"),
        (habit("Talkative", "optimizer=sgd"), "with optimizer=sgd is not supported"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_would_not_take_effect_is_refused_by_name(arguments, message, twinstep):
    output = twinstep(*arguments, expect=2)
    assert message in " ".join(output.split()) and "Traceback" not in output


@system
def test_a_schedule_that_the_checkpoint_overrules_is_named(tmp_path):
    assert "HAS CHANGED" not in train(tmp_path / "run", *habit("Small", "run.stop_at=2")).output
    assert "HAS CHANGED" not in train(tmp_path / "run", *habit("Small", "run.stop_at=3")).output
    longer = habit("Small", "schedule.steps=9", "run.accept_changes=true", "run.stop_at=4")
    assert "THE OPTIMIZER HAS CHANGED" in train(tmp_path / "run", *longer).output


@system
def test_assigning_to_a_sharded_weights_data_takes_effect(tmp_path):
    sharded = train(tmp_path / "sharded", *habit("Averaging", *SHARDED))
    assert_same(sharded, train(tmp_path / "whole", *habit("Averaging")), tolerance=1e-5)


@system
def test_the_trainer_gives_a_module_and_a_datamodule_the_runs_true_course(tmp_path):
    larger = "schedule.batch_size=6", "backend.microbatches=3", "schedule.steps=3epochs"
    run = train(tmp_path / "run", *habit("Counting", *larger, data="habits.Augmenting"))
    assert run.curve("train/sum").tolist() == [0, 6, 12]
    assert (set(run.curve("eval/distinct")), set(run.curve("train/total"))) == ({4}, {3})
    assert "schedule.batch_size=6 replaces the loader's 2" in run.output


@system
def test_accumulation_and_our_own_optimizer_fit_a_module_from_a_factory(tmp_path):
    ours = habit("build", "optimizer=sgd", "optimizer.lr=0.3")
    whole = train(tmp_path / "whole", *ours)
    halves = train(tmp_path / "halves", *ours, "backend.microbatches=2")
    assert whole.curve("train/lr").tolist() == [0.3] * 6
    np.testing.assert_allclose(halves.curve(), whole.curve(), 1e-5)


@system
@pytest.mark.parametrize(
    "layout",
    [
        ("dataset.by_rank=true", "backend.sharding=fsdp"),
        ("dataset.workers=2", "backend.microbatches=2"),
    ],
)
def test_streams_that_end_unevenly_give_each_example_once(layout, tmp_path):
    lines = "dataset.kind=Files", "backend.devices=2", "schedule.steps=20", *layout
    run = train(tmp_path / "run", *habit("Small", *lines, data="loading.streamed"))
    assert run.curve("train/sum")[:2].tolist() == [sum(range(21))] * 2
    for key in ("eval/count", "eval/distinct", "eval/examples"):
        assert set(run.curve(key)) == {21}
