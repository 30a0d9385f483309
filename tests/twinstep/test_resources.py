"""The cores and memory that a job asks for, on clusters that a stand-in `scontrol` describes."""

import os

import pytest

from commands import PROJECT
from twinstep.config.composer import Composer
from twinstep.contracts.backend_config import BackendConfig
from twinstep.sweeps import host_memory
from twinstep.sweeps.cluster import SlurmExecutor, SlurmSettings
from twinstep.sweeps.grid import GridSettings, expand, make_trials
from twinstep.sweeps.resources import Resources

GIB = 2**30
LARGE = "CPUEfctv=64 CPUTot=66 Gres=gpu:h100:8(S:0-1) RealMemory=512000 MemSpecLimit=12000"
SMALL = "CPUTot=16 Gres=gpu:2080:4,gpu:t4:4 RealMemory=64000"
NO_GPUS = "CPUTot=256 Gres=(null) RealMemory=2000000"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Describes a cluster in the words of SLURM 22.05."""

    def describe(*nodes, select="CR_CORE_MEMORY", default="DefMemPerCPU = 1000", partition=""):
        (tmp_path / "config").write_text(f"{default}\nSelectTypeParameters    = {select}\n")
        (tmp_path / "partitions").write_text(
            "PartitionName=other Default=NO MaxMemPerNode=1\n"
            f"PartitionName=gpu Default=YES SelectTypeParameters=NONE {partition}\n"
        )
        lines = [f"NodeName=n {node} Partitions=all,gpu\n" for node in nodes]
        (tmp_path / "nodes").write_text("".join(lines))

    (tmp_path / "scontrol").write_text('#!/bin/sh\ncat "$(dirname "$0")/$4"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return describe


def asked(gib, nodes=1, workers=4, **settings):
    """Returns the cores of each of 8 tasks, and the memory. With `gib=None` none may be planned."""
    backend = BackendConfig(name="lightning", devices=8, nodes=nodes)
    given = SlurmSettings(**settings).for_submitit(backend, gpus=True)
    found = Resources().complete(given, backend, workers, lambda: gib * GIB)
    return found.get("cpus_per_task"), found["mem"]


def test_a_job_asks_for_its_need_and_never_for_less_than_the_usual_share(cluster):
    cluster(LARGE)
    assert asked(100) == (6, "102400M")
    assert asked(1) == (6, "48000M")
    assert asked(1, additional_parameters={"exclusive": True}) == (6, "64000M")
    cluster(LARGE, partition="JobDefaults=DefMemPerGPU=30000")
    assert asked(100) == (6, "240000M")


def test_a_job_asks_for_no_more_than_its_nodes_have(cluster, capsys):
    cluster(LARGE, SMALL, NO_GPUS)
    assert asked(900, workers=16) == (8, "500000M")
    warnings = capsys.readouterr().err
    assert "dataset.workers=16" in warnings and "may need 900 GiB" in warnings
    assert asked(900, nodes=2) == asked(900, constraint="old") == (2, "64000M")
    assert asked(None, mem_per_cpu="20G") == (3, None)
    cluster(LARGE, partition="MaxCPUsPerNode=32 MaxMemPerCPU=4000")
    assert asked(900) == (4, "128000M")


def test_memory_is_left_alone_where_it_is_not_counted_or_all_given(cluster):
    cluster("CPUTot=64 Gres=gpu:8 RealMemory=1", select="CR_CORE")
    assert asked(None) == (6, None)
    cluster(LARGE, default="DefMemPerNode = UNLIMITED")
    assert asked(None) == (6, None)


def test_what_is_set_outright_wins(cluster, monkeypatch):
    cluster(LARGE)
    assert asked(None, cpus_per_task=99, mem_gb=1.5) == (99, "1536M")
    assert asked(None, mem_per_gpu="8G") == asked(None, srun_args=("--mem=1G",)) == (6, None)
    assert asked(None, additional_parameters={"mem_per_cpu": "1G", "cpus-per-task": 3}) == (3, None)
    assert asked(None, additional_parameters={"mem": 0, "cpus-per-gpu": 3}) == (None, None)
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "2G")
    assert asked(None) == (6, None)


@pytest.mark.parametrize("option", [{"gpus_per_task": 1}, {"gres": "gpu:8"}])
def test_gpus_are_not_asked_for_twice(option):
    given = SlurmSettings(additional_parameters=option).for_submitit(BackendConfig(), gpus=True)
    assert given["gpus_per_node"] is None


def scripts(tmp_path, *overrides):
    grid = expand(["+experiment=toy", *overrides], GridSettings())
    trials = make_trials(Composer([str(PROJECT)]), grid)
    return SlurmExecutor(SlurmSettings(gpus=True)).scripts(trials, tmp_path)


def test_a_large_sweep_is_planned_a_few_times(cluster, tmp_path, monkeypatch):
    def plan(trial, declared_only):
        depths.append(depth := trial.config.model.settings["depth"])
        return {"memory": {"state": 4 * depth * GIB, "on_host": 0, "fixed": 0}, "export_bytes": 0}

    cluster(LARGE)
    depths = []
    monkeypatch.setattr(host_memory, "dry_run", plan)
    (script,) = scripts(tmp_path, "model.depth=2", "seed=range(5)", "optimizer.lr=1,2")
    assert depths == [2] and "--mem=16384M" in script
    depths.clear()
    found = scripts(tmp_path, "model.depth=range(1,21)")
    assert len(depths) == 6 and {1, 20} < set(depths)
    assert any("--mem=108544M" in each and "--array=0-14" in each for each in found)


def test_a_model_that_cannot_be_planned_is_still_submitted(cluster, tmp_path, capsys):
    cluster(LARGE)
    (script,) = scripts(tmp_path, "backend=lightning", "schedule.phases.main.freeze=[haed]")
    assert "--mem=6144M" in script
    assert "leaves out the model" in capsys.readouterr().err
