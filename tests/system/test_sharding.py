"""The layout changes speed and memory, never the result."""

import contextlib
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from commands import Command, Run, assert_same, toy, train, wait_until
from twinstep.launch.world import free_port

pytestmark = pytest.mark.system
TORCHRUN = Path(sys.executable).with_name("torchrun")


def gan(backend, *overrides):
    return toy(f"backend={backend}", *overrides, experiment="toy_gan")


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("sharding", ["ddp", "fsdp", "hsdp"])
@pytest.mark.parametrize("devices", [2, 4])
def test_any_layout_matches_one_device(backend, devices, sharding, microbatches, trained, tmp_path):
    layout = f"backend={{devices:{devices},sharding:{sharding},microbatches:{microbatches}}}"
    two_shards = ["backend.shards=2"] * (sharding == "hsdp")
    run, alone = train(tmp_path / "run", *gan(backend, layout, *two_shards)), trained(*gan(backend))
    assert_same(run, alone, 1e-5)
    assert run.summary["metrics"]["eval/examples"] == 101
    assert run.output.count("Finished at step") == 1
    sizes = [each.summary["attempts"][0]["state_bytes_per_device"] for each in (run, alone)]
    assert (sizes[0] < 0.8 * sizes[1]) == (sharding != "ddp")


@pytest.mark.parametrize("microbatches", [1, 2])
def test_two_jax_processes_match_one_device(microbatches, trained, tmp_path):
    layout = f"backend={{devices:4,processes:2,sharding:fsdp,microbatches:{microbatches}}}"
    run = train(tmp_path / "run", *gan("jax", layout))
    assert_same(run, trained(*gan("jax")), 1e-5)
    assert sorted(log.name for log in (run.path / "logs").iterdir()) == ["rank-0.log", "rank-1.log"]


def test_what_spans_the_batch_spans_the_devices(backend, trained, tmp_path):
    """Batch statistics and gathered negatives; with recomputation, and the EMA on the host."""
    model = "model.across_batch=true", "backend.microbatches=2", "dataset.val=8"
    layout = "backend={devices:2,sharding:fsdp,activation_checkpointing:true,ema_on_cpu:true}"
    run = train(tmp_path / "run", *gan(backend, *model, layout))
    assert_same(run, trained(*gan("jax", *model)), 2e-5)


@pytest.mark.parametrize(
    "optimizer",
    ["name:sgd,momentum:0.9", "name:torch.optim.RMSprop,options:{eps:1e-4}"],
    ids=["sgd", "torch's own"],
)
def test_other_optimizers_shard_and_resume_too(optimizer, trained, tmp_path):
    arguments = toy("backend=lightning", f"optimizer={{eps:1e-8,{optimizer}}}")
    train(tmp_path / "run", *arguments, "run.stop_at=5")
    run = train(tmp_path / "run", *arguments, "backend={devices:2,sharding:fsdp}")
    assert_same(run, trained(*arguments), 1e-5)


def test_fewer_examples_than_ranks_and_a_nan_on_one_rank(backend, trained, tmp_path):
    arguments = toy(f"backend={backend}", "dataset.val=1", "model.poisoned=[3,9]")
    run = train(tmp_path / "run", *arguments, "backend={devices:2,processes:2,sharding:fsdp}")
    assert_same(run, trained(*arguments), 1e-5)
    assert (run.summary["metrics"]["eval/examples"], run.curve("train/skipped")[-1]) == (1, 2)


def test_ranks_started_by_torchrun_share_one_run(backend, trained, tmp_path):
    launcher = [TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={(port := free_port())}"]
    arguments = gan(backend, "backend.sharding=fsdp", "run.fresh=true")
    with socket.socket() as neighbour:
        if backend == "lightning":  # People give their second job the next port.
            with contextlib.suppress(OSError):
                neighbour.bind(("127.0.0.1", port + 1))
                neighbour.listen()
        output = Command(*arguments, cwd=tmp_path, prefix=launcher).wait().output
    (folder,) = tmp_path.glob("runs/*/*")
    assert_same(Run(folder), trained(*gan(backend)), 1e-5)
    assert output.count("Finished at step") == 1
    assert len(Run(folder).summary["attempts"][0]["devices"]) == 2


@pytest.mark.parametrize(
    ("fault", "shown"),
    [("raise", "Rank 1 failed with ZeroDivisionError: planted"), ("kill", "Rank 1 was killed")],
)
def test_one_failing_rank_ends_them_all(backend, fault, shown, tmp_path):
    arguments = toy(f"backend={backend}", "backend={devices:2,processes:2}", f"model.fault={fault}")
    command = Command(*arguments, "run.dir=run", cwd=tmp_path, cold=True)
    parent = psutil.Process(command.pid)
    wait_until(lambda: len(parent.children()) == 2)
    ranks = parent.children()
    command.wait(expect=1, timeout=300)
    assert shown in command.output
    assert command.output.count("Error: Rank") == 1
    assert not any(rank.is_running() for rank in ranks)
    assert Run(tmp_path / "run").summary["status"] == "failed"


def test_ranks_listen_on_loopback_agree_on_a_stop_and_die_with_their_parent(backend, tmp_path):
    arguments = toy(f"backend={backend}", "backend={devices:2,processes:2}", "model.delay=0.05")
    arguments += ["schedule.steps=5000", "run.dir=run"]
    run, command = Run(tmp_path / "run"), Command(*arguments, cwd=tmp_path, cold=True)
    command.wait_for(lambda: run.step >= 3)
    ranks = psutil.Process(command.pid).children()
    sockets = [each for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert sockets
    # Once ranks have met, JAX's gloo connects them through the address of the host's name.
    gloo = [socket.gethostbyname(socket.gethostname())] * (backend == "jax")
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1", *gloo}
    ranks[-1].send_signal(signal.SIGUSR2)
    command.wait(expect=128 + signal.SIGUSR2)
    stopped = run.step
    assert run.checkpoints == [stopped]

    command = Command(*arguments, cwd=tmp_path, cold=True).wait_for(lambda: run.step > stopped)
    ranks = psutil.Process(command.pid).children()
    command.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(alive, ranks)), timeout=30)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("devices", [1, 4])
def test_a_run_saved_on_two_devices_continues_on_others(backend, devices, trained, tmp_path):
    """The toy logs the mean index of its examples, so equal logs mean equal examples."""
    two = "backend={devices:2,processes:2,sharding:fsdp}"
    train(tmp_path / "run", *gan(backend, two, "run.stop_at=14"))
    run = train(tmp_path / "run", *gan(backend, f"backend={{devices:{devices},sharding:fsdp}}"))
    assert_same(run, trained(*gan(backend)), 1e-5)


def test_mae_resnet_gives_one_curve_on_any_backend_and_layout(backend, trained, tmp_path):
    start = "+experiment=mae_resnet", "log.every=1", "run.stop_at=20"
    reference = trained(*start, "backend=jax").curve()
    alone = trained(*start, f"backend={backend}").curve()
    sharded = train(
        tmp_path / "run", *start, f"backend={backend}", "backend={devices:2,sharding:fsdp}"
    )
    np.testing.assert_allclose(alone[0], reference[0], rtol=1e-5)
    np.testing.assert_allclose(alone, reference, rtol=5e-3)
    np.testing.assert_allclose(sharded.curve(), alone, rtol=5e-3)


def test_torch_compile_keeps_the_result_and_the_names(trained, tmp_path):
    run = train(tmp_path / "run", *toy("backend=lightning", "backend.compile=true"))
    assert_same(run, trained(*toy("backend=lightning")), 1e-5)
