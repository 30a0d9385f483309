"""Early stopping, plateaus, `until` and typed callbacks, in runs and one by one."""

import json
import math
import shutil
import threading
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import PROJECT, assert_same, toy, train
from twinstep import UsageError
from twinstep.callbacks import Controller, EndPhase, Evaluated, Observer, ScaleKnob, Stop
from twinstep.config.composer import Composer
from twinstep.config.optimizer import OptimizerConfig
from twinstep.config.schema import ScheduleConfig
from twinstep.config.steering import EarlyStopConfig, PlateauConfig
from twinstep.config.validation import from_dict
from twinstep.experiment.stages import Experiment
from twinstep.runs import continuation
from twinstep.runs.best import find_best
from twinstep.runs.folder import RunFolder
from twinstep.runs.identity import base_folder
from twinstep.schedule.timeline import Timeline
from twinstep.steering.controllers import EarlyStop, Plateau
from twinstep.steering.decision_log import DecisionLog
from twinstep.steering.saved_state import SavedState
from twinstep.training.reporter import MainReporter

TORCH = toy("backend=lightning", "eval.every=2", "eval.samples=8", "optimizer.ema=null")
STOPPING = (
    *TORCH,
    "+eval.evaluators.script={_target_:steerers.Scripted,errors:[5,3,4,2,2.5,2,3,1]}",
    "early_stop={metric:eval/error,patience:3}",
    "plateau={metric:eval/error,patience:2,factor:0.25}",
    "checkpoint.keep_last=1",
    "+callbacks.diary._target_=steerers.Diary",
)


def experiment(*words):
    return Experiment(Composer([PROJECT]).config(["+experiment=toy", *words]))


def decisions(run):
    return [(each["step"], each["action"]) for each in run.summary["decisions"]]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stopped") / "run", *STOPPING)


def test_a_run_stops_when_patience_runs_out_and_keeps_its_best(stopped):
    summary = stopped.summary
    assert (summary["status"], summary["step"], summary["steps"]) == ("finished", 14, 20)
    assert "eval/error has not improved on 2 in 3 evaluations" in summary["stopped_early"]
    assert summary["best"] == {"metric": "eval/error", "step": 8, "value": 2}
    assert summary["phases"]["finetune"] == [12, 14]
    assert stopped.checkpoints == [8, 14]
    assert json.loads((stopped.path / "export/model.json").read_text())["step"] == 14


def test_the_best_step_is_that_of_the_stopping_metric(stopped):
    assert find_best(RunFolder(stopped.path)).step == 8


def test_an_evaluator_is_told_of_an_early_end(stopped):
    assert [step for step, key in stopped.results if key == "eval/at_end"] == [14]


def test_a_plateau_lowers_the_rate_from_the_next_step_on(stopped):
    assert decisions(stopped) == [(12, "scale"), (14, "stop")]
    assert stopped.curve("train/lr")[11:13].tolist() == [1e-2, 0.25e-2]


def test_an_observer_gets_each_event_once_and_in_order(stopped):
    status, *entries = json.loads((stopped.path / "diary.json").read_text())
    logged = [[r["step"], r.get("train/loss", r.get("eval/loss"))] for r in stopped.rows[:-1]]
    assert status == "finished" and [[step, value] for step, _, value in entries] == logged


@pytest.mark.system
def test_a_stopped_run_stays_finished_until_its_patience_changes(stopped, tmp_path):

    folder = shutil.copytree(stopped.path, tmp_path / "run")
    assert "nothing left to do" in train(folder, *STOPPING).output
    longer = train(folder, *STOPPING, "schedule.steps=30", "run.accept_changes=true").summary
    assert (longer["status"], longer["step"]) == ("finished", 14) and longer["stopped_early"]
    patient = train(folder, *STOPPING, "early_stop.patience=4", "run.accept_changes=true").summary
    assert (patient["step"], patient["stopped_early"], patient["best"]["step"]) == (20, None, 16)


@pytest.mark.system
def test_a_controller_decides_alike_in_a_continued_run(tmp_path):
    words = *TORCH, "+callbacks.own={_target_:steerers.Gambler,stop:11}"
    straight = train(tmp_path / "straight", *words)
    assert decisions(straight) == [(5, "scale"), (7, "end_phase"), (10, "scale"), (11, "stop")]
    assert straight.summary["phases"] == {"warmup": [0, 4], "main": [4, 7], "finetune": [7, 11]}
    assert (11, "eval/loss") in straight.results
    train(tmp_path / "broken", *words, "run.stop_at=8")
    assert_same(train(tmp_path / "broken", *words), straight)


def test_until_ends_a_phase_by_a_step_or_says_that_it_did_not(tmp_path):
    run = train(
        tmp_path / "run",
        *TORCH,
        "schedule.phases.warmup.until={metric:eval/loss,below:0}",
        "schedule.phases.main.until={metric:train/loss,above:0}",
    )
    assert run.summary["phases"] == {"warmup": [0, 4], "main": [4, 5], "finetune": [5, 13]}
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 13)
    assert run.output.count("without reaching") == 1 and "warmup ended without" in run.output


@pytest.mark.system
def test_a_misspelt_metric_is_refused_before_the_first_step(tmp_path):
    run = train(tmp_path / "run", *TORCH, "early_stop.metric=eval/mean_loss", expect=2)
    assert "is not a metric. Did you mean" in run.output and not run.rows


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("early_stop.patience=5", "early_stop.metric is needed"),
        ("early_stop.metric=eval/loss", "Add eval.every="),
        ("early_stop.metric=train/loss", "should be an evaluation's"),
        ("early_stop.metric=eval/score", "early_stop.best_is is needed"),
        ("early_stop.metric=test/loss eval.every=2", "measured on the test split"),
        ("plateau={metric:eval/loss,phases:[mian]} eval.every=2", "Did you mean main?"),
        ("plateau={metric:eval/loss,knob:lrr} eval.every=2", "Did you mean lr?"),
        ("plateau={metric:eval/loss,factor:2} eval.every=2", "between 0 and 1"),
        ("schedule.phases.main.until.metric=train/loss", "above or `below` is needed"),
    ],
)
def test_steering_that_cannot_work_is_refused(words, message):
    with pytest.raises(UsageError, match=message.replace("?", r"\?")):
        experiment(*words.split()).check()


def test_patience_that_cannot_run_out_is_warned_of():
    with pytest.warns(UserWarning, match="only 3 evaluations count"):
        experiment("early_stop.metric=eval/loss", "eval.every=5").check()


def test_what_steers_a_run_names_its_folder():
    def folder(*words):
        return base_folder(experiment(*words).config)

    stopping, own = "early_stop.metric=eval/loss", "+callbacks.a._target_=steerers.Gambler"
    assert folder() == folder("eval.every=2", "+callbacks.a._target_=steerers.Diary")
    assert folder(stopping, "eval.every=2") != folder(stopping, "eval.every=3")
    assert len({folder(), folder(own), folder(own, "+callbacks.a.stop=3")}) == 3


def timeline(phases=None, steps=100, **more):
    schedule = from_dict(ScheduleConfig, {"steps": steps, "phases": phases, **more})
    return Timeline(schedule, OptimizerConfig(lr=1.0), {}, lambda: 10)


def answers(controller, values, line=None):
    found = {}
    for step, value in enumerate(values, 1):
        if answer := controller.on_evaluation(Evaluated(step, "", {"eval/acc": value}, {})):
            found[step] = answer
            line and line.scale(answer.knob, answer.factor, step)
    return found


@pytest.mark.parametrize(
    ("settings", "values", "step"),
    [
        ({}, [1, 2, 2, 1, 9], 4),
        ({"min_delta": 0.5}, [1, 1.3, 1.5, 9], 3),
        ({"min_delta": 0.5}, [1, 1.3, 1.6, 1, 1], 5),
        ({"best_is": "min"}, [1, 2, 3], 3),
        ({}, [math.nan, math.nan], 2),
        ({}, [1, math.inf, math.nan], 3),
        ({"after": 2}, [9, 9, 1, 2, 1, 1], 6),
        ({"phases": ["b"]}, [9, 1, 1, 1, 2, 1, 1], 7),
    ],
)
def test_patience_counts_evaluations_in_a_row(settings, values, step):
    config = from_dict(EarlyStopConfig, {"metric": "eval/acc", "patience": 2, **settings})
    found = answers(EarlyStop(config, timeline({"a": {"length": 3}, "b": {}})), values)
    assert min(found) == step and isinstance(found[step], Stop)


def test_a_plateau_waits_anew_and_stops_at_its_floor():
    line = timeline()
    found = answers(
        Plateau(PlateauConfig(metric="eval/acc", patience=2, floor=0.2), line), [1] * 12, line
    )
    assert {step: each.factor for step, each in found.items()} == {3: 0.5, 5: 0.5, 7: 0.8}
    assert [line.at(step).knobs["lr"] for step in (2, 3, 50)] == pytest.approx([1, 0.5, 0.2])


UNTIL = {"metric": "eval/loss", "below": 1}


def test_the_next_phase_of_length_rest_gets_the_saved_steps():
    decay = {"lr": {"from": 1.0, "to": 0.0}}
    line = timeline({"a": {"until": UNTIL}, "b": {"length": "10%"}, "c": {"knobs": decay}})
    assert [each.name for each in line.phases] == ["a", "b"]
    line.end_phase(40)
    assert [(p.name, p.start, p.end) for p in line.phases] == [
        ("a", 0, 40),
        ("b", 40, 50),
        ("c", 50, 100),
    ]
    assert line.at(75).knobs["lr"] == 0.5


@given(st.integers(1, 29), st.sampled_from(["nearest", "none"]), st.sampled_from(["rest", "70%"]))
def test_ending_a_phase_changes_no_earlier_step_and_leaves_no_gap(step, rounding, length):
    phases = {
        "a": {"length": "30%", "until": UNTIL, "knobs": {"lr": {"from": 0.0, "to": 1.0}}},
        "b": {"length": length, "knobs": {"lr": {"shape": "cosine", "to": 0.0, "over": "rest"}}},
    }
    planned, line = (timeline(phases, 101, rounding=rounding) for _ in range(2))
    line.end_phase(step)
    assert all(line.at(n).knobs == planned.at(n).knobs for n in range(step))
    assert [(each.start, each.end) for each in line.phases] == [(0, step), (step, line.steps)]
    assert line.steps == (101 if length == "rest" else 101 - planned.phases[0].end + step)
    assert line.at(step).knobs["lr"] == pytest.approx(planned.at(step).knobs["lr"], abs=0.03)
    assert line.at(line.steps - 1).knobs["lr"] < 1e-3


def test_an_extended_run_keeps_the_course_of_a_phase_that_ended_early():
    def continued(kept, saved):
        config = experiment(
            "schedule.steps=100",
            "schedule.phases.warmup.until={metric:train/loss,below:1}",
        ).config
        line = Timeline(config.schedule, config.optimizer, {"contrast": 1.0}, lambda: 10, kept)
        (log := DecisionLog(config, line)).restore(saved)
        return log, line

    log, line = continued({}, [])
    log.follow(log.entry_for(5, "mine", EndPhase()))
    extended_log, extended = continued({"warmup": 5}, log.snapshot())
    assert extended_log.entries == log.entries
    assert [extended.at(n).knobs for n in range(30)] == [line.at(n).knobs for n in range(30)]


@pytest.mark.parametrize(("step", "kept"), [(None, ["warmup", "main"]), (8, ["warmup"])])
def test_going_back_before_a_decision_frees_its_phase(stopped, tmp_path, step, kept):
    run = RunFolder(shutil.copytree(stopped.path, tmp_path / "run"))
    with run.editing() as state:
        state.decisions = [{"step": 12, "phase": "main", "action": "end_phase"}]
    config = Composer([PROJECT]).config([*STOPPING[1:], "schedule.steps=30"])
    config = replace(config, run=replace(config.run, resume_from=step))
    assert list(continuation.kept_lengths(config, run)) == kept


def test_keep_best_counts_the_evaluations_that_early_stopping_passes_over(stopped, tmp_path):
    run = RunFolder(shutil.copytree(stopped.path, tmp_path / "run"))
    words = *STOPPING[1:], "early_stop.after=9", "checkpoint.keep_best=eval/error"
    made = Experiment(Composer([PROJECT]).config(words))
    log = DecisionLog(made.config, made.timeline)
    MainReporter(made.config, run, 14, made.timeline, log).close("finished", 14, {})
    assert run.state().best["step"] == 8


def test_a_hook_that_would_never_be_called_is_refused():
    with pytest.raises(UsageError, match="Did you mean on_evaluation"):
        type("Mine", (Observer,), {"on_evaluate": lambda self, event: None})
    with pytest.raises(ValueError, match="finite"):
        ScaleKnob("lr", math.nan)


def test_slots_are_saved_and_what_cannot_be_is_named():
    @dataclass(slots=True)
    class Counter(Controller):
        count: int = 0

    old, new = Counter(), Counter()
    old.lock, old.helper = threading.Lock(), RuntimeError(1)
    state = SavedState("callbacks.mine", old)
    old.count, old.helper.args = 3, (2,)
    with pytest.warns(UserWarning, match="changed its attribute helper") as caught:
        SavedState("callbacks.mine", new).load(state.dumped())
    assert new.count == 3 and len(caught) == 1
    old.count, old.helper.args = bytes(2**24), (1,)
    with pytest.raises(UsageError, match="may have 16,777,216"):
        state.dumped()
