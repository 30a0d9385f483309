"""`twinstep doctor`, and what jobs ask for, here and on the cluster that `local-cluster` starts."""

import os
import subprocess
from pathlib import Path

import pytest

from commands import Run, toy

pytestmark = pytest.mark.system
SLURM = "hydra/launcher=slurm"


@pytest.fixture
def cluster():
    if not Path(os.environ.get("SLURM_CONF", "none")).with_name(".local-cluster").exists():
        assert not os.environ.get("CI"), "CI must start the cluster"
        pytest.skip('start the cluster: eval "$(tests/system/local-cluster up DIR --accounting)"')


def outcomes(output):
    lines = [line.split()[:2] for line in output.splitlines()]
    return {check: status for status, check in lines if status in ("ok", "skip", "warn", "FAIL")}


PASSED = dict.fromkeys(["versions", "run.root", "cache", "devices", "collectives"], "ok")


def test_a_sound_machine_passes_and_is_left_as_it_was(backend, twinstep, tmp_path):
    layout = "backend={devices:2,processes:2,accelerator:cpu}"
    output = twinstep("doctor", f"backend={backend}", layout, env={"TMPDIR": str(tmp_path)})
    assert outcomes(output) == PASSED | {"wandb": "skip"}
    assert len(output.splitlines()) == 6 and f"{backend} has 2 × cpu" in output
    assert not list(tmp_path.glob("runs*")) and not list(tmp_path.glob("twinstep-*"))


def test_every_fault_is_listed_with_its_way_out(twinstep, tmp_path):
    (tmp_path / "file").touch()
    faults = "run.root=file/runs", "checkpoint.dir=file/c", "backend.accelerator=tpu"
    env = {"TMPDIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    output = twinstep("doctor", *faults, "tracker=wandb", env=env, expect=1)
    failed = {check for check, status in outcomes(output).items() if status == "FAIL"}
    assert failed == {"run.root", "checkpoint.dir", "devices", "wandb"}
    assert "pip install 'jax[tpu]" in output and "wandb login" in output


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("backend.nodes=2", "Add hydra/launcher=slurm"),
        ("backend.device=2", "Did you mean backend.devices"),
        ("bakend.devices=2", "Did you mean backend"),
    ],
)
def test_a_bad_override_is_refused(twinstep, word, said):
    assert said in twinstep("doctor", word, expect=2)


def test_the_doctor_checks_two_nodes_through_the_launcher(cluster, twinstep, tmp_path):
    output = twinstep("doctor", SLURM, "backend.nodes=2", "backend.accelerator=cpu")
    assert outcomes(output) == PASSED | {"slurm": "ok", "wandb": "skip"}
    assert "jax has 2 × cpu on 2 node(s)" in output
    assert not list(tmp_path.iterdir())


def test_a_job_fits_its_node_and_refuses_to_fall_back_on_cpus(cluster, twinstep, tmp_path):
    """The cluster has no GPUs, so the job's script sets the variable as SLURM would."""
    given = "hydra.launcher.setup=['export SLURM_JOB_GPUS=0']", "hydra.launcher.name=unfit"
    stray = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    arguments = toy(SLURM, *given, "dataset.workers=9", "run.dir=run")
    output = twinstep(*arguments, env=stray, expect=1)
    assert "'jax[cuda13]" in output and "too few for 1 device(s)" in output
    command = ["scontrol", "show", "job", Run(tmp_path / "run").summary["job"]]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "CPUs/Task=8" in shown and "MinMemoryNode=13G" in shown
