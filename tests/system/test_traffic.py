"""What JAX's sharded step sends on eight devices, as read from the compiled program."""

import json
import math
from dataclasses import replace

import pytest

from commands import PROJECT
from processes import in_a_new_process
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.experiment.needs import with_exports
from twinstep.jobs.trials import make_trial
from twinstep.planning.assumptions import Assumed
from twinstep.planning.compiled import abstract_trainer
from twinstep_jax import collectives

pytestmark = pytest.mark.system
FSDP = "backend={devices:8,sharding:fsdp}"


def check_system(system):
    gathered, placed = [], collectives._placed

    def counting(array, split):
        gathered.append(0 if split else array.nbytes)
        return placed(array, split)

    collectives._placed = counting
    # At this size, gathered activations would be many times the parameters.
    trial = make_trial(Composer([]), [f"+experiment={system}", FSDP, "schedule.batch_size=256"])
    experiment = Assumed(with_exports(to_dict(trial.config), only_existing=True), False, {})
    *_, stage = experiment.optimization.stages.values()
    step = stage, experiment.columns, experiment.timeline.at(0).knobs
    trainer = abstract_trainer(experiment)
    sent = trainer.compiled(*step).sent
    parameters = 4 * sum(map(math.prod, experiment.module_spec.parameters.values()))
    # A gather costs its size, and the all-reduce of its gradient twice that.
    own = 3 * sum(gathered)
    print(f"{system}: {sum(sent.values()) / parameters:.2f}, own {own / parameters:.2f}")
    assert sent.keys() == {"all-gather", "all-reduce"}
    assert parameters < sum(sent.values()) <= 4 * parameters + own

    on_gpus = replace(experiment.config.backend, accelerator="gpu", precision="bf16")
    traced = abstract_trainer(experiment.with_backend(on_gpus)).traced(*step)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "xbf16>" in program and "callback" not in program


@pytest.mark.parametrize("system", ["mae_resnet", "splice", "unitok", "infinity", "merlot_reserve"])
def test_a_system_sends_weights_and_its_own_gathers_and_lowers_for_cuda(system):
    in_a_new_process(check_system, system)


@pytest.fixture
def sent(twinstep):
    """A user's transformer's traffic, in multiples of its parameters' bytes."""

    def call(*overrides):
        command = "plan", f"--config-dir={PROJECT}", "+experiment=transformer", FSDP, *overrides
        output = twinstep(*command, "--compile", "--json")
        plan = json.loads(output[output.index("{\n") :])
        print(overrides, ratio := plan["compiled"]["sent"] / plan["export_bytes"])
        return ratio

    return call


def test_a_users_transformer_sends_the_same_for_any_batch_and_less_if_it_keeps_weights(sent):
    small = sent()
    assert 3 < small == sent("schedule.batch_size=256") <= 4
    assert 2 < sent("backend.reshard=false") < small - 0.5


@pytest.mark.parametrize(
    "habit",
    ["model.scanned=true", "backend.activation_checkpointing=true", "backend.sharding=hsdp"],
)
def test_so_does_one_that_is_scanned_recomputed_or_sharded_in_groups(habit, sent):
    assert 2 < sent(habit, "schedule.batch_size=256") <= 4


def test_weights_are_gathered_inside_the_loop_over_micro_batches():
    in_a_new_process(check_accumulation)


def check_accumulation():
    def compiled(parts):
        overrides = "+experiment=transformer", FSDP, f"backend.microbatches={parts}"
        trial = make_trial(Composer([PROJECT]), [*overrides, f"schedule.batch_size={8 * parts}"])
        experiment = Assumed(trial.config, False, {})
        (stage,) = experiment.optimization.stages.values()
        knobs = experiment.timeline.at(0).knobs
        return abstract_trainer(experiment).compiled(stage, experiment.columns, knobs)

    once, often = compiled(1), compiled(4)
    assert often.sent["all-gather"] == pytest.approx(4 * once.sent["all-gather"], 0.01)
    assert often.temporaries < once.temporaries
