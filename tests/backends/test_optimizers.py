"""16-bit moments, Adam without bias correction, decay towards the first weights, `init.moments`."""

import numpy as np
import pytest

from commands import BACKENDS, assert_same, assert_same_weights, toy, train
from slopes import slopes_bench
from twinstep.runs.checkpoints import Checkpoint

FIRST = np.array([1.0, -2.0, 0.5, 3.0], np.float32)
SLOPES = np.random.default_rng(0).standard_normal((6, 1, 4)).astype(np.float32)
LR, DECAY = 0.1, 0.5
BF16_ADAM = "optimizer.name=adam_bf16", "optimizer.decay_to=initial"


def by_hand(name, bias_correction=True, decay_to="zero"):
    weight, mean, square = FIRST.astype(float), 0, 0
    for count, (slope,) in enumerate(SLOPES, 1):
        mean, square = 0.9 * mean + 0.1 * slope, 0.95 * square + 0.05 * slope**2
        first, second = (1 - 0.9**count, 1 - 0.95**count) if bias_correction else (1, 1)
        step = slope if name == "sgd" else mean / first / (np.sqrt(square / second) + 1e-8)
        weight = weight - LR * (step + DECAY * (weight - FIRST * (decay_to == "initial")))
    return weight


@pytest.mark.parametrize(
    "rule",
    [
        {"name": "adamw", "bias_correction": False},
        {"name": "adamw", "decay_to": "initial"},
        {"name": "sgd", "decay_to": "initial"},
        {"name": "adam_bf16"},
        {"name": "adam_bf16", "bias_correction": False, "decay_to": "initial"},
    ],
    ids=str,
)
def test_a_rule_follows_its_formula_and_skips_a_step_that_is_not_finite(backend, rule, tmp_path):
    bench = slopes_bench(backend, {"w": FIRST}, optimizer=rule | {"lr": LR, "weight_decay": DECAY})
    for slope in [*SLOPES[:3], SLOPES[0] * np.nan, *SLOPES[3:]]:
        bench.step({"w": slope})
    state = bench.state(tmp_path / "state")
    tolerance = 2e-3 if rule["name"] == "adam_bf16" else 1e-5
    np.testing.assert_allclose(state["model/w"], by_hand(**rule), atol=tolerance)
    slots = {n.split("/")[1]: a.itemsize for n, a in state.items() if "optimizer" in n and a.ndim}
    assert slots == bench.config.optimizer.slots


def test_both_backends_code_the_second_moment_alike_from_underflow_to_overflow():
    import jax.numpy as jnp
    import torch

    from twinstep_jax import adam
    from twinstep_lightning import adam_bf16

    squares = np.append(10 ** np.random.default_rng(0).uniform(-16, 16, 10_000), 0).astype("f4")
    codes = adam_bf16.encode(torch.tensor(squares))
    np.testing.assert_array_equal(
        codes.float(), np.asarray(adam.encode(jnp.array(squares)), np.float32)
    )
    decoded, in_range = adam_bf16.decode(codes).numpy(), (squares > 1e-11) & (squares < 1e12)
    np.testing.assert_allclose(decoded[in_range], squares[in_range], rtol=2**-8 / 3 + 1e-5)
    assert np.isfinite(decoded).all()


@pytest.mark.system
def test_bf16_moments_and_anchors_continue_on_either_backend(backend, trained, tmp_path):
    whole, other = trained(*toy(f"backend={backend}", *BF16_ADAM)), ({*BACKENDS} - {backend}).pop()
    for name in (backend, other):
        train(tmp_path / name, *toy(f"backend={name}", *BF16_ADAM, "run.stop_at=7"))
    assert_same(train(tmp_path / backend, *toy(f"backend={backend}", *BF16_ADAM)), whole)
    assert_same_weights(
        train(tmp_path / other, *toy(f"backend={backend}", *BF16_ADAM)), whole, 3e-4
    )


@pytest.mark.system
def test_a_run_starts_from_the_moments_behind_another_runs_export(backend, trained, tmp_path):
    first = trained(*toy("backend=jax", *BF16_ADAM))
    # With these betas and no rate, a step leaves all that it started from as it was.
    still = "optimizer={betas:[0.999999999,0.999999999],bias_correction:false,lr:0}"
    start = (
        f"init_from={first.path / 'export'}",
        "init={moments:true,skip:[blocks.0]}",
        "run.stop_at=1",
    )
    second = train(tmp_path / "run", *toy(f"backend={backend}", *BF16_ADAM, still, *start))
    before, after = (
        {name: each.read().astype(float) for name, each in Checkpoint(path).state().items()}
        for path in (first.path / "checkpoints/20", second.path / "checkpoints/1")
    )
    for name in first.weights():
        for kind in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq_code"):
            if not name.startswith("blocks.0"):
                np.testing.assert_array_equal(after[f"{kind}/{name}"], before[f"{kind}/{name}"])
        fresh = np.abs(after[f"optimizer/exp_avg/{name}"]).max() < 1e-8
        assert fresh == name.startswith(("blocks.0", "critic"))  # the critic has had no gradient
        np.testing.assert_array_equal(after[f"optimizer/anchor/{name}"], after[f"model/{name}"])


def test_a_beta_of_one_is_refused(twinstep):
    assert "optimizer.betas" in twinstep(*toy("optimizer.betas=[0.9,1]"), expect=2)


@pytest.mark.system
def test_moments_that_are_absent_or_of_another_optimizer_are_refused(trained, twinstep):
    first = trained(*toy("backend=jax", *BF16_ADAM)).path
    start = *toy("backend=lightning"), "init.moments=true"
    assert "state of adam_bf16, which adamw" in twinstep(*start, f"init_from={first}", expect=2)
    weights = f"init_from={first / 'export/model.safetensors'}"
    assert "holds only weights" in twinstep(*start, weights, expect=2)
