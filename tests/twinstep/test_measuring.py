"""`plan --measure`. The search is tested on given times, and no test asserts a speed."""

import json

import pytest

from commands import CHECKOUT, PROJECT
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.experiment.stages import Experiment
from twinstep.planning import measuring
from twinstep.planning.assumptions import Assumed
from twinstep.planning.timing import Timing, time_steps

FULL = Timing(failure="The run ran out of memory on the device.")


@pytest.fixture
def search(monkeypatch):
    """Takes each backend's times for 1, 2, 4… micro-batches. Asking for another is a failure."""
    monkeypatch.setattr(measuring, "_would_exhaust_the_host", lambda _: False)
    monkeypatch.setattr(measuring.psutil, "cpu_percent", lambda _: 0)

    def call(*words, spans_batch=False, **times):
        def timed(config):
            found = times[config.backend.name][config.backend.microbatches.bit_length() - 1]
            return found if isinstance(found, Timing) else Timing(found, spans_batch)

        monkeypatch.setattr(measuring, "time_steps", timed)
        config = Composer([str(PROJECT)]).config(["+experiment=toy", *words])
        found = measuring.measure(Assumed(config, False, {}))
        assert len(found["trials"]) == sum(map(len, times.values()))
        return " ".join(found["overrides"])

    return call


def test_smaller_parts_are_tried_until_they_fit_and_while_they_may_pay(search):
    found = search(jax=[FULL, FULL, 9, 10, 20], lightning=[10, 8, 11])
    assert found == "backend=lightning backend.microbatches=2"


def test_a_gain_within_the_noise_changes_nothing(search):
    assert search(jax=[10, 9.7, 20], lightning=[9.6, 20]) == "backend=jax backend.microbatches=1"


def test_accumulation_that_changes_the_results_is_the_last_resort(search):
    found = search(jax=[FULL, 1], lightning=[10], spans_batch=True)
    assert found == "backend=lightning backend.microbatches=1"
    found = search(jax=[FULL, 1], lightning=[FULL, 2], spans_batch=True)
    assert found == "backend=jax backend.microbatches=2"


def test_the_overrides_undo_what_only_the_other_backend_takes(search):
    found = search("backend.bridge=true", jax=[Timing(failure="No.")], lightning=[1, 2])
    assert found == "backend=lightning backend.microbatches=1 backend.bridge=false"


def test_a_lightning_module_keeps_its_batch_sampler_and_its_micro_batches(monkeypatch):
    def timed(config):
        assert Experiment(config).steps_per_epoch  # It refuses a batch size beside a sampler.
        return Timing(1 / config.backend.microbatches)

    monkeypatch.setattr(measuring, "time_steps", timed)
    monkeypatch.setattr(measuring.psutil, "cpu_percent", lambda _: 0)
    config = Composer([str(PROJECT.with_name("lightning_projects"))]).config(["+experiment=tagger"])
    found = measuring.measure(Assumed(config, False, {}))
    assert any(each["changes_results"] for each in found["trials"])
    assert found["fastest"]["microbatches"] == 1


def test_without_a_step_the_cause_is_the_error(search):
    with pytest.raises(UsageError, match=r"No step could be timed\.\nPlanted"):
        search(jax=[Timing(failure="Planted")], lightning=[Timing(failure="Other")])
    with pytest.raises(UsageError, match="the real data, which is not here"):
        search("dataset.file=/absent")


@pytest.mark.system
def test_real_steps_are_timed_on_both_backends_and_leave_no_run(twinstep, tmp_path):
    words = "+experiment=toy_gan", "schedule.batch_size=2", "backend.devices=2"
    said = twinstep("plan", f"--config-dir={PROJECT}", *words, "--measure", "--json", cold=True)
    measured = json.loads(said[said.index("{\n") :])["measured"]
    assert [each["backend"] for each in measured["trials"]] == ["jax", "lightning"]
    assert all(each["seconds"] and not each["failure"] for each in measured["trials"])
    assert measured["overrides"][0] == f"backend={measured['fastest']['backend']}"
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_a_module_whose_scheduler_needs_an_evaluation_is_timed(monkeypatch):
    monkeypatch.chdir(CHECKOUT / "docs/lightning")  # Its epochs have 19 steps.
    timing = time_steps(Composer(["configs"]).config(["backend=lightning"]))
    assert timing.seconds, timing.failure
