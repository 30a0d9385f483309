"""Named evaluation sets, `--step best`, and the test split's distance from every decision."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from safetensors.torch import load_file

import twinstep as api
from commands import CHECKOUT, PROJECT, assert_same_weights, toy, train
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.experiment.stages import Experiment
from twinstep.runs.folder import RunFolder
from twinstep.weights import open_weights

MINE, LIGHTNING = f"--config-dir={PROJECT}", CHECKOUT / "tests/support/lightning_projects"
THREE_WAY = toy("dataset._target_=held_out.ThreeWay", "eval.every=5", "checkpoint.every=5")
SETS = (
    "checkpoint.keep_last=null",
    "eval.evaluators.size._target_=held_out.Size",
    "eval.sets.hard={evaluators:{own:{_target_:held_out.Size,name:own}}}",
    "eval.sets.same={split:val}",
    "eval.sets.few={split:train,samples:9,variants:[],metrics:[loss]}",
    "eval.sets.other={dataset:{_target_:toy.Points,val:19},shared_evaluators:false}",
    "eval.sets.final={split:test}",
    "eval.sets.later={split:hard,during_training:false}",
)


@pytest.fixture
def run(trained):
    return trained(*THREE_WAY, *SETS, "backend=lightning")


@pytest.fixture
def copy(run, tmp_path):
    """Gives a copy of the run in which metrics have the values asked for, at steps 5 to 20."""

    def call(curves=(), lines=()):
        path = shutil.copytree(run.path, tmp_path / "copy", dirs_exist_ok=True)
        rows = run.rows
        for key, values in dict(curves).items():
            for row, value in zip((r for r in rows if "eval/loss" in r), values, strict=True):
                row[key] = value
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        stored = Composer([str(PROJECT)]).config([f"run.dir={path}", *lines])
        RunFolder(path).store_config(to_dict(stored))
        return path

    return call


def evaluated(twinstep, tmp_path, *arguments):
    output = twinstep("eval", *arguments, "-o", "results")
    return json.loads((tmp_path / "results/results.json").read_text())[0]["metrics"], output


def assert_sets(metrics):
    counts = {k.removesuffix("/examples"): v for k, v in metrics.items() if k.endswith("/examples")}
    sizes = {"eval": 37, "eval_hard": 23, "eval_same": 37, "eval_other": 19, "test_final": 41}
    expected = {f"{prefix}{variant}": n for prefix, n in sizes.items() for variant in ("", "_all")}
    expected["eval_few"] = 9
    expected |= {f"{prefix[:4]}_ema{prefix[4:]}": n for prefix, n in expected.items()}
    assert {prefix: n for prefix, n in counts.items() if prefix != "train"} == expected
    assert metrics["eval_same/loss"] == metrics["eval/loss"] != metrics["eval_hard/loss"]
    assert metrics["eval_ema_same_all/loss"] == metrics["eval_ema_all/loss"]
    assert metrics["eval_hard/own"] == metrics["eval_hard/size"] == 23
    assert not {"eval/own", "eval_other/size"} & metrics.keys()
    assert {k for k in metrics if k.startswith("eval_few/")} == {
        "eval_few/loss",
        "eval_few/examples",
    }


def test_each_set_has_its_own_examples_and_metrics(run):
    assert_sets(run.summary["metrics"])


@pytest.mark.system
def test_sets_count_each_example_once_on_two_devices_and_change_no_weight(run, backend, tmp_path):
    two = train(tmp_path / "two", *THREE_WAY, *SETS, f"backend={backend}", "backend.devices=2")
    assert_sets(found := two.summary["metrics"])
    for key, value in run.summary["metrics"].items():
        assert not key.startswith(("eval", "test")) or found[key] == pytest.approx(value, 1e-3), key
    assert_same_weights(two, train(tmp_path / "none", *THREE_WAY, f"backend={backend}"), 1e-4)


def experiment(*overrides):
    return Experiment(Composer([str(PROJECT)]).config([*THREE_WAY[1:], *overrides]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["eval.sets.all.split=hard"], "Both the variant all and the evaluation set all"),
        (["eval.sets.hard={}", "eval.sets.hard_all.split=val"], "logged as eval_hard_all/"),
        (["eval.sets.ema.split=hard"], "eval.sets.ema could not be told from .* eval_ema"),
        (["eval.sets.quick_train.split=hard"], "eval_quick"),
        (["eval.sets.hrad={}"], "set hrad: The dataset has no split hrad. Did you mean hard"),
        (["eval.sets.hard.variants=[al]"], "eval.sets.hard.variants: .* Did you mean all"),
        (["eval.sets.x.dataset={_target_:toy.Points,file:absent}"], "set x: .* does not exist"),
        (["dataset.with_hard=true", "eval.sets.hard.split=val"], "validation data of that name"),
    ],
)
def test_a_set_that_would_mislead_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        (built := experiment(*settings)).check()
        _ = built.eval_sets


def test_a_set_keeps_a_cache_of_its_own_and_a_test_set_its_prefix():
    built = experiment("dataset.with_hard=true", "eval.sets.test={}", "eval.sets.test_b.split=val")
    assert [each.prefix(True) for each in built.eval_sets] == [
        "eval_ema_hard",
        "test_ema",
        "test_ema_b",
    ]
    hard, test, _ = (each.data.fingerprint for each in built.eval_sets)
    assert len({hard, test, built.data.fingerprint}) == 3


@pytest.mark.system
def test_an_unknown_metric_of_a_set_is_refused_before_the_first_step(tmp_path):
    refused = train(tmp_path / "run", *THREE_WAY, "eval.sets.hard.metrics=[los]", expect=2)
    assert "los is no metric. Did you mean loss?" in refused.output and not refused.rows


def test_the_best_step_is_tested_on_the_weights_that_were_measured(run, copy, twinstep, tmp_path):
    path = copy({"eval_ema/loss": [3, 1, None, 2]}, lines=["checkpoint.keep_best=eval_ema/loss"])
    before = (path / "metrics.jsonl").read_bytes(), (path / "summary.json").read_bytes()
    found, output = evaluated(twinstep, tmp_path, path, MINE, "--split=test", "--step=best")
    assert "is 10: eval_ema/loss is 1 there" in output and "EMA weights" in output
    assert {key.partition("/")[0] for key in found} == {"test_ema", "test_ema_all"}
    assert found["test_ema/loss"] == pytest.approx(run.results[10, "test_ema_final/loss"], 1e-5)
    (record,) = api.open_run(path).evaluations()
    assert (record["split"], record["step"], record["metrics"]) == ("test", 10, found)
    assert before == ((path / "metrics.jsonl").read_bytes(), (path / "summary.json").read_bytes())


@pytest.mark.system
def test_eval_takes_a_sets_name_and_by_default_repeats_the_runs_figures(
    run, copy, twinstep, tmp_path
):
    found, _ = evaluated(twinstep, tmp_path, path := copy(), MINE, "--split=later")
    assert all("later" in key for key in found)
    assert found["eval_later/loss"] == pytest.approx(run.results[20, "eval_hard/loss"], 1e-5)
    assert_sets(evaluated(twinstep, tmp_path, path, MINE)[0])
    assert "Did you mean later?" in twinstep("eval", path, MINE, "--split=latter", expect=2)


@pytest.mark.parametrize(
    ("lines", "step"),
    [
        ([], 15),
        (["early_stop.metric=eval_hard/accuracy", "main_metrics=[eval/loss]"], 10),
        (["main_metrics=[test_final/loss,eval/size,eval_hard/accuracy,eval/loss]"], 10),
        (["main_metrics=[eval_hard/accuracy]", "checkpoint.keep_best=eval/size"], 20),
        (["checkpoint.keep_best=eval/size", "checkpoint.best_is=max"], 5),
    ],
)
def test_the_best_step_follows_the_runs_goal(copy, lines, step):
    curves = {
        "eval/loss": [None, 2, 1, 1],
        "eval_hard/accuracy": [0.1, 0.9, None, 0.5],
        "eval/size": [4, 3, 2, 1],
        "test_final/loss": [0, 1, 1, 1],
    }
    assert open_weights(str(copy(curves, lines=lines)), "best").card["step"] == step


@pytest.mark.system
@pytest.mark.parametrize("only", ["after=10", "phases=[finetune]"])
def test_the_best_step_is_the_one_that_early_stop_keeps(only, tmp_path):
    watch = "early_stop.metric=eval/loss", "early_stop.best_is=max", f"early_stop.{only}"
    run = train(tmp_path / "run", *THREE_WAY, *watch, "backend=lightning")
    assert run.results[5, "eval/loss"] > run.summary["best"]["value"]
    assert open_weights(str(run.path), "best").card["step"] == run.summary["best"]["step"] >= 15


def test_there_is_never_a_second_best(copy):
    shutil.rmtree((path := copy({"eval/loss": [3, 1, 2, 4]})) / "checkpoints/10")
    with pytest.raises(UsageError, match=r"is 10: .* no checkpoint.* 5 \(3\), 12, 15 \(2\)"):
        open_weights(str(path), "best")
    with pytest.raises(UsageError, match="eval/loss was never finite"):
        open_weights(str(copy({"eval/loss": [None] * 4})), "best")
    with pytest.raises(UsageError, match="not a run folder"):
        open_weights(str(path / "export"), "best")


@pytest.mark.system
def test_an_export_of_the_best_step_remembers_which_weights_were_best(copy, twinstep, tmp_path):
    path = copy({"eval/loss": [3, 1, 2, 4]})
    twinstep("export", path, "--step=best", "-o", "best")
    raw = api.load_torch(path, "raw", 10, PROJECT).state_dict()
    for module in (
        api.load_torch(path, "auto", "best", PROJECT),
        api.load_torch(tmp_path / "best", config_dir=PROJECT),
    ):
        torch.testing.assert_close(module.state_dict(), raw, rtol=0, atol=0)


@pytest.mark.system
def test_a_test_split_in_the_place_of_validation_decides_nothing(twinstep, tmp_path):
    tainted = *THREE_WAY, "dataset.val_is_test=true"
    run = train(tmp_path / "run", *tainted)
    assert "eval/ is measured on test data" in run.output
    assert "on the test split" in twinstep("export", run.path, "--step=best", "-o", "x", expect=2)
    refused = train(tmp_path / "kept", *tainted, "early_stop.metric=eval_ema_all/loss", expect=2)
    assert "test split" in refused.output and not refused.rows
    search = "-m", *tainted, "hydra/sweeper=optuna", "optimizer.lr=interval(0.001,0.01)"
    for metric, status in {"eval/loss": 0, "test/loss": 2}.items():
        settings = f"hydra.sweeper.metric={metric}", "hydra.sweeper.n_trials=1"
        output = twinstep(*search, *settings, expect=status)
        assert f"hydra.sweeper.metric={metric} is measured on the test split" in output


@pytest.mark.system
def test_a_search_maximises_an_accuracy(twinstep):
    output = twinstep(
        *("-m", *toy("schedule.steps=5"), "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3"),
        *("eval.evaluators.size={_target_:held_out.Size,name:accuracy}", "dataset.val=30,101"),
        "hydra.sweeper.metric=eval/accuracy",
    )
    assert "Best eval/accuracy: 101" in output and "dataset.val=30" in output


@pytest.mark.system
def test_a_search_can_rank_runs_that_stop_early_by_their_best(twinstep):
    output = twinstep(
        *("-m", *toy("backend=lightning", "eval.every=2"), "hydra/sweeper=optuna", "seed=0,1"),
        "+eval.evaluators.script={_target_:steerers.Scripted,errors:[5,3,4]}",
        "early_stop={metric:eval/error,patience:1}",
        *("hydra.sweeper.n_trials=1", "hydra.sweeper.metric=best/eval/error"),
    )
    assert "Best best/eval/error: 3," in output and "finished early" in output


def several(*overrides):
    targets = "model._target_=several.Line", "dataset._target_=several.Shifts"
    return f"--config-dir={LIGHTNING}", *targets, "schedule.steps=8", *overrides


@pytest.mark.system
@pytest.mark.parametrize(("devices", "second"), [(1, "1"), (2, "far")])
def test_several_loaders_give_what_lightning_gives(
    devices, second, twinstep, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(LIGHTNING)
    from several import Line, Shifts

    settings = f"backend.devices={devices}", f"dataset.named={second == 'far'}"
    extra = "eval.sets.again.split=val", "eval.quick_every=4"
    run = train(tmp_path / "run", *several(*settings, *extra))
    (module := Line()).load_state_dict(load_file(run.path / "export/model.safetensors"))
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    found = run.summary["metrics"]
    for number, expected in enumerate(trainer.validate(module, Shifts(), verbose=False)):
        for name in ("loss", "error"):
            value = expected[f"{name}/dataloader_idx_{number}"]
            np.testing.assert_allclose(
                found[f"{['eval', f'eval_{second}'][number]}/{name}"], value, 1e-5
            )
    assert (found["eval/examples"], found[f"eval_{second}/examples"]) == (11, 7)
    assert (found["eval/loaders"], found["eval/epochs"]) == (2, 2)
    assert found["eval_again/error"] == pytest.approx(found["eval/error"])

    arguments = twinstep, tmp_path, run.path, several()[0], f"backend.devices={devices}"
    tested, _ = evaluated(*arguments, "--split=test", "--step=best")
    first, other = trainer.test(module, Shifts(), verbose=False)
    assert tested["test/final"] == pytest.approx(first["final/dataloader_idx_0"], 1e-5)
    assert tested["test_1/final"] == pytest.approx(other["final/dataloader_idx_1"], 1e-5)
    alone, _ = evaluated(*arguments, f"--split={second}")
    assert alone == pytest.approx(
        {k: v for k, v in found.items() if k.startswith(f"eval_{second}/")}
    )


@pytest.mark.system
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.shared=true", "logs self.errors.0 for several loaders"),
        ("eval.sets.test_a.split=val", "validation hooks must not see"),
    ],
)
def test_a_module_is_kept_from_mixing_sets(setting, message, tmp_path):
    refused = train(tmp_path / "run", *several(setting), expect=2)
    assert message in refused.output and not refused.rows
