"""How a rank finds its place, its peers and its GPUs."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from commands import PROJECT, toy, train, wait_until
from twinstep import RunError, UsageError
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.host import gpus
from twinstep.launch import rendezvous, world

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
INHERITED = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}


def test_stray_variables_are_no_place(capsys):
    assert world.detect(INHERITED | {"WORLD_SIZE": "1"}) is None
    assert world.detect({"RANK": "captain"}) is None
    assert world.detect({"RANK": "1", "WORLD_SIZE": "2"}) is None
    assert "RANK=1 and WORLD_SIZE=2 are ignored" in capsys.readouterr().err


def test_srun_comes_before_inherited_variables_and_after_a_torchrun_that_it_started():
    place = world.detect(SRUN | INHERITED)
    assert (place.launcher, place.rank, place.size) == ("srun", 1, 2)
    place = world.detect(SRUN | INHERITED | {"TORCHELASTIC_RUN_ID": "none"})
    assert (place.launcher, place.rank, place.size) == ("torchrun", 0, 4)


@pytest.mark.parametrize("wrong", [{"RANK": "x"}, {"RANK": "4"}, {"LOCAL_WORLD_SIZE": "3"}])
def test_variables_that_make_no_sense_are_named(wrong):
    with pytest.raises(UsageError, match=r"{}={}.*unset them".format(*next(iter(wrong.items())))):
        world.detect(INHERITED | wrong)


def test_srun_takes_rank_zeros_address_from_the_user():
    two_nodes = SRUN | {"SLURM_STEP_NUM_NODES": "2", "TWINSTEP_ADDRESS": "127.0.0.9"}
    assert world.detect(two_nodes).address == "127.0.0.9"


def met(views, absent=()):
    """Calls the roll with a thread for each rank. Returns each one's place, or its error."""
    port, own = world.free_port(), threading.local()

    def call(rank):
        own.view = views[rank]
        try:
            return rendezvous.roll_call(
                World(rank, len(views), rank, len(views), port=port, launcher="srun")
            )
        except RunError as error:
            return str(error)

    present = [rank for rank in range(len(views)) if rank not in absent]
    with mock.patch.object(rendezvous, "gpu_view", lambda: own.view), ThreadPoolExecutor(8) as pool:
        return list(pool.map(call, present))


@pytest.mark.parametrize(
    ("views", "visible", "chosen"),
    [
        ("aaaa", 4, [0, 1, 2, 3]),  # --gpus-per-node=4
        ("abcd", 1, [0, 0, 0, 0]),  # --gpus-per-task=1
        ("aabb", 2, [0, 1, 0, 1]),  # --gpu-bind=closest, with two sockets
        ("abab", 2, [0, 0, 1, 1]),  # the same, with tasks dealt out in turn
    ],
)
def test_ranks_divide_the_gpus_that_they_see_together(views, visible, chosen):
    places = met(views)
    assert [gpu for place in places for gpu in place.own_gpus(1, visible)] == chosen
    assert {place.gpus_on_node(visible) for place in places} == {4}


def test_two_ranks_that_see_the_same_single_gpu_have_one_between_them():
    assert {place.gpus_on_node(1) for place in met("aa")} == {1}


def test_lightning_takes_the_one_gpu_that_a_task_sees():
    import torch

    from twinstep_lightning.backend import _choose_device

    settings = BackendConfig(name="lightning", devices=2)
    with mock.patch.multiple("torch.cuda", device_count=lambda: 1, set_device=mock.DEFAULT):
        assert _choose_device(settings, met("ab")[1]) == torch.device("cuda", 0)
        with pytest.raises(UsageError, match=r"devices=2 asks for more than the 1 GPU"):
            _choose_device(settings, met("aa")[1])


def test_threads_start_on_the_ranks_own_gpu():
    import torch

    from twinstep_lightning.backend import _choose_device

    current = threading.local()  # as CUDA keeps it
    cuda = {"device_count": lambda: 2, "set_device": lambda d: setattr(current, "gpu", d.index)}
    try:
        with mock.patch.multiple(torch.cuda, **cuda), ThreadPoolExecutor() as pool:
            _choose_device(BackendConfig(name="lightning", devices=2), World(1, 2, 1, 2))
            assert pool.submit(lambda: (current.gpu, sys.getprofile())).result() == (1, None)
    finally:
        threading.setprofile(None)


def test_every_rank_is_told_who_never_came(monkeypatch):
    monkeypatch.setenv("TWINSTEP_RENDEZVOUS_SECONDS", "0.8")
    first, second = met("aaaa", absent=[1, 3])
    assert first == second and first.startswith("Rank(s) 1, 3 of 4 have not reached rank 0")


def test_a_rank_says_where_it_looked_for_rank_zero(monkeypatch):
    monkeypatch.setenv("TWINSTEP_RENDEZVOUS_SECONDS", "0")
    place = World(1, 2, 0, 1, "localhost", world.free_port(), "srun")
    said = rf"localhost:{place.port} .*resolves to loopback.*TWINSTEP_ADDRESS"
    with pytest.raises(RunError, match=said):
        rendezvous.roll_call(place)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(RunError, match=rf"port {port} .*in use.*MASTER_PORT"):
            rendezvous.roll_call(World(0, 2, 0, 2, port=port, launcher="torchrun"))


def test_a_caller_that_is_no_rank_is_passed_over():
    first = World(0, 2, 0, 2, port=world.free_port(), launcher="srun")

    def called(words):
        with socket.socket() as line:
            return line.connect_ex(("127.0.0.1", first.port)) == 0 and line.send(words)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rendezvous.roll_call, first)
        for words in (b"GET / HTTP/1.1\r\n", b'[1, 3, "another job"]\n'):
            wait_until(lambda words=words: called(words))
        second = rendezvous.roll_call(World(1, 2, 1, 2, port=first.port, launcher="srun"))
        assert waiting.result().gpu_peers == second.gpu_peers == (0, 1)


@pytest.mark.parametrize(
    ("variable", "asks"),
    [
        ("SLURM_JOB_GPUS=0", True),
        ("SLURM_GPUS_PER_NODE=h100:10", True),
        ("SLURM_GPUS_ON_NODE=0", False),
        ("SLURM_GPUS=h100:0", False),
        ("SLURM_STEP_GPUS=", False),
    ],
)
def test_a_request_for_gpus_is_read_from_slurms_variables(variable, asks):
    with mock.patch.dict(os.environ, [variable.split("=")], clear=True):
        assert gpus.gpu_request() == (variable if asks else None)


@pytest.mark.system
def test_a_job_with_gpus_trains_on_cpus_only_if_told_to(backend, twinstep, tmp_path):
    arguments, job = toy(f"backend={backend}", "run.stop_at=1"), {"SLURM_JOB_GPUS": "0"}
    output = twinstep(*arguments, env=job, expect=2)
    assert "SLURM_JOB_GPUS=0" in output and "'jax[cuda13]" in output
    assert not list(tmp_path.iterdir())
    assert "Stopped at step 1" in twinstep(*arguments, "backend.accelerator=cpu", env=job)
    (run,) = tmp_path.glob("runs/toy/*")
    again = "eval", run, f"--config-dir={PROJECT}", "backend.accelerator=auto"
    assert "SLURM_JOB_GPUS=0" in twinstep(*again, env=job, expect=2)


@pytest.mark.system
def test_our_own_ranks_ignore_what_a_finished_torchrun_left_behind(tmp_path):
    left = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    arguments = toy("backend=lightning", "backend.devices=2", "run.stop_at=1")
    assert train(tmp_path / "run", *arguments, env=left).step == 1
