"""The GPU path, against the CPU's results."""

import os

import numpy as np
import pytest

from commands import assert_same, toy, train

pytestmark = [pytest.mark.system, pytest.mark.gpu]
SYSTEMS = "mae_resnet", "splice", "unitok", "infinity", "merlot_reserve"


def gan(backend, accelerator, *overrides):
    chosen = f"backend={backend}", f"backend.accelerator={accelerator}"
    return toy(*chosen, *overrides, experiment="toy_gan")


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 1e-2), ("bf16", 5e-2), ("fp16", 5e-2)]
)
def test_each_precision_follows_the_cpus_curve(backend, precision, tolerance, trained, tmp_path):
    run = train(tmp_path / "run", *gan(backend, "gpu", f"backend.precision={precision}"))
    assert run.summary["attempts"][0]["devices"] != ["cpu"]
    assert "Tensor Cores" not in run.output, "Fabric's advice would override backend.precision"
    np.testing.assert_allclose(run.curve(), trained(*gan(backend, "cpu")).curve(), tolerance)
    assert 0 < run.curve("time/peak_memory")[-1] < 2**29, "the device's, and not the host's"


def test_the_deterministic_mode_resumes_exactly(backend, tmp_path):
    arguments = gan(backend, "gpu", "backend.deterministic=true", "model.dropout=0.2")
    train(tmp_path / "a", *arguments, "run.stop_at=7")
    assert_same(train(tmp_path / "a", *arguments), train(tmp_path / "b", *arguments))


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_match_one_device(backend, sharding, trained, tmp_path):
    if "," not in os.environ["CUDA_VISIBLE_DEVICES"]:
        pytest.skip("needs two GPUs")
    layout = f"backend={{devices:2,sharding:{sharding},ema_on_cpu:true}}"
    run = train(tmp_path / "run", *gan(backend, "gpu", layout))
    assert_same(run, trained(*gan(backend, "cpu")), 1e-4)


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_system_trains_in_bf16(system, backend, tmp_path_factory):
    root = tmp_path_factory.getbasetemp() / "gpu"  # so that Infinity's tokenizer is trained once
    arguments = f"+experiment={system}", f"backend={backend}", "schedule.steps=20"
    settings = "backend={accelerator:gpu,precision:bf16}"
    metrics = train(root / f"{system}-{backend}", *arguments, settings).summary["metrics"]
    assert metrics["train/skipped"] == 0 and np.isfinite(metrics["eval/loss"])
