"""What a run says of its own speed. The clock is the tests', so nothing here is timed."""

import gzip

import numpy as np
import pytest

from commands import PROJECT, assert_same, toy, train
from twinstep.config.composer import Composer
from twinstep.contracts.step import StepPlan
from twinstep.training import throughput
from twinstep.training.utilisation import peak_flops

TOY_FLOPS = 2 * 16 * (2 * 6 * 8 + 3 * (2 * (8 * 7 + 7 * 8) + 8 * 5))


@pytest.fixture
def warned(monkeypatch, capsys):
    """Makes steps of (seconds, wait for data, compilations, width), and returns the warnings."""

    def call(steps):
        now = {"time": 0.0, "compiled": 0}
        monkeypatch.setattr(throughput.time, "perf_counter", lambda: now["time"])
        config = Composer([str(PROJECT)]).config(["+experiment=toy"])
        meter = throughput.Throughput(config, 2, lambda: now["compiled"], lambda: None)
        for step, (seconds, waited, compiled, width) in enumerate(steps):
            now |= {"time": now["time"] + seconds, "compiled": now["compiled"] + compiled}
            meter.stepped(StepPlan(step, None, {}), {"text": np.zeros((2, width))}, waited, 2)
        return capsys.readouterr().err

    return call


def test_a_slow_loader_is_named_once_and_a_slow_start_is_not(warned):
    assert not warned([(60, 30, 1, 1)] + [(1, 0.1, 0, 1)] * 50)
    said = warned([(1, 0.1, 0, 1)] * 20 + [(1, 0.6, 0, 1)] * 50)
    assert said.count("Warning") == 1 and "60%" in said and "dataset.workers from 0" in said


def test_recompiling_is_named_with_its_cause_and_buckets_are_not(warned):
    assert not warned([(1, 0, n < 2, 1 + n % 2) for n in range(30)])
    said = warned([(1, 0, 1, n) for n in range(30)])
    assert said.count("keeps recompiling") == 1 and "text changed" in said


@pytest.mark.system
def test_a_real_step_that_keeps_recompiling_is_noticed(tmp_path):
    run = train(tmp_path / "run", *toy("model._target_=planted.Growing", "run.stop_at=7"))
    assert "keeps recompiling: 6 times by step 6. The batch's padding changed" in run.output


@pytest.mark.system
def test_speed_memory_utilisation_and_a_trace_change_nothing(backend, trained, tmp_path):
    watching = "log.profile=[3,4]", "log.peak_flops=1e9"
    run = train(tmp_path / "run", *toy(f"backend={backend}", *watching))
    plain = trained(*toy(f"backend={backend}"))
    assert_same(run, plain)
    step, data, compute = (run.curve(f"time/{name}") for name in ("step", "data", "compute"))
    np.testing.assert_allclose(data + compute, step)
    np.testing.assert_allclose(run.curve("time/examples_per_second") * step, 16)
    np.testing.assert_allclose(run.curve("time/mfu") * step * 1e9, TOY_FLOPS)
    assert len(step) == 20 and not len(plain.curve("time/mfu"))
    assert 1e8 < run.curve("time/peak_memory")[-1] < 1e11
    (trace,) = run.path.glob("profile/3-4/rank-0/**/*.trace.json.gz")
    assert (b"train_step" if backend == "jax" else b"aten::addmm") in gzip.decompress(
        trace.read_bytes()
    )


@pytest.mark.system
def test_utilisation_is_that_of_one_device(backend, tmp_path):
    layout = "backend={devices:2,microbatches:2,activation_checkpointing:true}"
    arguments = toy(f"backend={backend}", layout, "model.across_batch=true", "log.peak_flops=1e9")
    run = train(tmp_path / "run", *arguments, "run.stop_at=2", "log.profile=[2,9]")
    flops = run.curve("time/mfu") * run.curve("time/step") * 1e9
    # The contrastive term adds a few products.
    assert len(flops) == 2 and TOY_FLOPS / 2 < flops[0] < 0.75 * TOY_FLOPS
    assert list(run.path.glob("profile/2-9/rank-0/**/*.trace.json.gz"))


@pytest.mark.parametrize("span", ["[21,30]", "[5,4]"])
def test_a_trace_that_could_never_start_is_refused(span, twinstep):
    output = twinstep(*toy("backend=lightning", f"log.profile={span}"), expect=2)
    assert "log.profile=" in output


def test_peak_rates_are_those_in_lightnings_table():
    import torch
    from lightning.fabric.utilities.throughput import _CUDA_FLOPS, _TPU_FLOPS

    chips = {
        "NVIDIA H100 80GB HBM3": "h100 sxm",
        "NVIDIA H100 PCIe": "h100 pcie",
        "NVIDIA A100-SXM4-40GB": "a100",
        "NVIDIA L4": "l4",
        "Tesla V100-SXM2-32GB": "v100 sxm",
        "Tesla T4": "t4",
    }
    for name, chip in chips.items():
        theirs = _CUDA_FLOPS[chip]
        expected = theirs[torch.float32], theirs.get("tfloat32", theirs[torch.float32])
        found = [peak_flops(name, precision) for precision in ("fp32", "tf32", "fp16")]
        assert found == pytest.approx([*expected, theirs[torch.float16]])
    assert peak_flops("TPU v5 lite", "bf16") == _TPU_FLOPS["v5litepod"]
    assert peak_flops("NVIDIA L40S", "bf16") is None and peak_flops("cpu", "fp32") is None
