"""`debug=fast`, and what keeps debug runs apart from real ones."""

import hashlib
import json
import re

import pytest

import twinstep as api
from commands import CHECKOUT, PROJECT, Run, assert_same_weights, stranger, toy, train
from twinstep.config.composer import Composer
from twinstep.config.debugging import shortened_if_fast
from twinstep.experiment.stages import Experiment
from twinstep.jobs.trials import make_trial


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def with_absent_data(composer, *lines):
    try:
        return composer.config(lines)
    except api.UsageError as error:
        key = "".join(re.findall(r"^(\S+) is needed|mandatory value: (\S+)", str(error))[0])
        return with_absent_data(composer, *lines, f"{key}=/absent")


@pytest.mark.system
def test_every_preset_is_cut_to_a_few_steps_without_opening_its_data():
    composer = Composer()
    for preset in sorted(CHECKOUT.glob("conf/experiment/*.yaml")):
        config = with_absent_data(composer, f"+experiment={preset.stem}", "debug=fast")
        assert shortened_if_fast(config) == config
        timeline = Experiment(config)._lay_out(lambda: pytest.fail("an epoch remains"))
        assert 3 <= timeline.steps <= 15, preset.stem
        assert {phase.end - phase.start for phase in timeline.phases} == {3}


@pytest.mark.system
def test_a_fast_run_has_every_phase_and_update_and_runs_again_when_repeated(twinstep, tmp_path):
    words = toy("backend=lightning", "debug=fast", "schedule.steps=90epochs", experiment="toy_gan")
    twinstep(*words, "eval.every=2epochs", "eval.quick_every=1epoch", "log.every=100")
    (run,) = map(Run, tmp_path.glob("runs/toy_gan/*"))
    assert run.summary["phases"] == {"warmup": [0, 3], "main": [3, 6], "finetune": [6, 9]}
    assert (len(run.curve()), len(run.curve("train/critic_loss"))) == (9, 3)
    assert run.curve("eval/examples").tolist() == [32] and len(run.curve("eval_quick/loss")) == 1
    assert run.checkpoints[-1] == 9 and run.weights()

    assert "nothing left to do" not in twinstep(*words)
    assert_same_weights(Run(f"{run.path}-2"), run)
    assert "toy_gan (debug=fast)" in twinstep("runs")
    assert json.loads(twinstep("runs", "--json", "--where", "experiment=toy_gan")) == []
    assert not api.find_runs(tmp_path) and len(api.find_runs(tmp_path, "debug=fast")) == 2


def test_only_a_fast_run_makes_do_with_a_fast_need(tmp_path):
    needing = "+experiment=toy", "init_from=needs://first", "+needs.first.experiment=toy"
    composer, root = Composer([PROJECT]), f"run.root={tmp_path}"
    real, fast, nan = (
        make_trial(composer, [*needing, root, f"debug={mode}"]).needs[0]
        for mode in ("null", "fast", "nan")
    )
    assert fast.config.debug == "fast" and fast.run != real.run == nan.run


@pytest.mark.system
def test_a_debug_command_leaves_a_real_run_alone(twinstep, tmp_path):
    words = stranger("checkpoint.every=2", "checkpoint.keep_last=null", "optimizer.ema=0.5")
    whole, real = train(tmp_path / "whole", *words), train(tmp_path / "a", *words, "run.stop_at=8")
    before, again = contents(real.path), [f"--config-dir={PROJECT}", f"run.dir={real.path}"]

    twinstep(*again, "debug=fast")
    assert Run(tmp_path / "a.debug-fast").step == 3
    assert "from step 8" in (output := twinstep(*again, "debug=nan")) and "Warning" not in output
    assert "from step 4" in twinstep("-m", *again, "debug=nan", "run.resume_from=4")
    for name in ("a.debug-nan", "a.debug-nan-2"):
        assert_same_weights(Run(tmp_path / name), whole)
        assert Run(tmp_path / name).results == whole.results
    assert "only at" in twinstep(*again, "debug=nan", "run.resume_from=5", expect=2)
    assert "no steps left" in twinstep(again[0], f"run.dir={whole.path}", "debug=nan", expect=2)
    assert contents(real.path) == before


@pytest.mark.system
def test_a_stopped_debug_run_continues(twinstep):
    twinstep(*stranger("debug=fast", "run.stop_at=2"))
    assert "from step 2" in twinstep(*stranger("debug=fast"))
