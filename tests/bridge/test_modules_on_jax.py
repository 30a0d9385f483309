"""A `LightningModule` gives `Trainer.fit`'s numbers on JAX, and moves between the backends."""

import json

import numpy as np
import pytest

from commands import assert_same, train
from with_trainer import PROJECTS, assert_as_fitted, fitted, project

JAX, LIGHTNING = "backend=jax", "backend=lightning"
SHARDED = ("backend.devices=2", "backend.sharding=fsdp")
system, learn = pytest.mark.system, pytest.mark.learn


@pytest.fixture(scope="module")
def both(tmp_path_factory, trained):
    """Returns Lightning's trainer, its results, and our run from the same first weights."""
    folder = tmp_path_factory.mktemp("lightning")

    def call(name, *overrides):
        trainer, results, weights = fitted(name, folder)
        run = trained(*(arguments := project(name, f"init_from={weights}", *overrides)))
        run.arguments = arguments
        return trainer, results, run

    return call


def case(name, layout, mark=learn):
    return pytest.param(name, layout, marks=mark, id=name + "-sharded" * bool(layout))


CASES = [
    case("annealed", (), system),
    case("annealed", SHARDED),
    *(case(name, layout) for name in ("classifier", "autoencoder") for layout in ((), SHARDED)),
]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_losses_metrics_and_weights_are_the_trainers(both, name, layout):
    trainer, expected, run = both(name, JAX, *layout)
    assert_as_fitted(run, trainer, expected)


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_resuming_changes_nothing(both, tmp_path, name, layout):
    *_, straight = both(name, JAX, *layout)
    for stop in (6,) if (name, layout) == ("annealed", ()) else (6, 8):
        train(tmp_path / "run", *straight.arguments, f"run.stop_at={stop}")
    assert_same(train(tmp_path / "run", *straight.arguments), straight)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("annealed", ()),
        case("classifier", ()),
        case("classifier", SHARDED, system),
        case("autoencoder", ()),
        case("autoencoder", SHARDED),
    ],
)
def test_either_backend_continues_the_others_run(tmp_path, name, layout):
    trainer, expected, weights = fitted(name, tmp_path)
    first = project(name, f"init_from={weights}")
    train(tmp_path / "run", *first, LIGHTNING, "run.stop_at=3")
    train(tmp_path / "run", *first, JAX, *layout, "run.stop_at=9")
    assert_as_fitted(train(tmp_path / "run", *first, LIGHTNING), trainer, expected)


@system
def test_numbers_that_change_in_every_step_do_not_trace_it_anew(both):
    *_, run = both("annealed", JAX)
    assert "has been traced" not in run.output


@learn
def test_a_step_that_is_traced_again_and_again_says_why(both):
    *_, run = both("autoencoder", JAX)
    assert "has been traced 8 times" in run.output and "float(batch_idx" in run.output


@learn
@pytest.mark.parametrize(
    "settings",
    [
        ("optimizer=adamw", "optimizer.ema=0.5", "optimizer.clip=0.3"),
        ("backend.microbatches=2", "optimizer.ema=0.5", "run.check_gradients=true"),
        ("model.optimizer._target_=torch.optim.RMSprop",),
        ("schedule.freeze=[net.layers]",),
    ],
)
def test_other_settings_give_the_lightning_backends_numbers(trained, settings):
    on_jax, expected = (trained(*project("classifier", b, *settings)) for b in (JAX, LIGHTNING))
    assert_same(on_jax, expected, tolerance=1e-3)


@learn
def test_hooks_come_in_the_lightning_backends_order(tmp_path):
    for backend in (JAX, LIGHTNING):
        arguments = "model._target_=habits.Talkative", "dataset._target_=habits.Augmenting"
        arguments += "schedule.steps=4", f"--config-dir={PROJECTS}", backend
        train(tmp_path / backend[8:], *arguments, env={"HOOKS": str(tmp_path / f"{backend}.txt")})
    ours, theirs = (
        [e for e in (tmp_path / f"{b}.txt").read_text().splitlines() if "training_step" not in e]
        for b in (JAX, LIGHTNING)
    )
    assert ours == theirs


@learn
def test_the_other_commands_work(both, twinstep, tmp_path):
    trainer, _, run = both("classifier", JAX)
    module, data, own = trainer.lightning_module, trainer.datamodule, f"--config-dir={PROJECTS}"
    twinstep("eval", run.path, own, "--split=test", "-o", "test")
    (found,) = json.loads((tmp_path / "test/results.json").read_text())
    (expected,) = trainer.test(module, datamodule=data, verbose=False)
    assert found["metrics"] == pytest.approx({"test/acc": expected["acc"], "test/examples": 30})

    twinstep("export", run.path, "-o", "out")
    twinstep("predict", "out", own, "--split=predict", "-o", "split.npy", JAX)
    expected = np.concatenate(trainer.predict(module, datamodule=data))
    np.testing.assert_allclose(np.load(tmp_path / "split.npy"), expected, atol=1e-4)

    plan = json.loads(twinstep("plan", *project("classifier", JAX), "--json"))
    assert plan["memory"]["optimizer"] >= 2 * 4 * plan["parameters"]["total"]
