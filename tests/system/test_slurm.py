"""On the real two-node cluster that `local-cluster` starts."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from commands import CHECKOUT, PROJECT, Command, Run, assert_same, toy, wait_until
from films import write_subtitled
from twinstep.launch.process import thread_share

SLURM = "hydra/launcher=slurm"
DETACH = "hydra.launcher.detach=true"
pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def _cluster(tmp_path):
    """Never a cluster that other people use. A test that fails leaves no job behind."""
    configured = os.path.dirname(os.environ.get("SLURM_CONF", ""))  # noqa: PTH120
    if not os.path.exists(f"{configured}/.local-cluster"):  # noqa: PTH110
        assert not os.environ.get("CI"), "CI must start the cluster"
        pytest.skip('start the cluster: eval "$(tests/system/local-cluster up DIR --accounting)"')
    yield
    queue = (line.split(" ", 1) for line in slurm("squeue", "-ho", "%F %Z").splitlines())
    if jobs := [job for job, folder in queue if folder == str(tmp_path)]:
        slurm("scancel", *jobs)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def state(job):
    return slurm("sacct", "--noheader", "--allocations", "-P", "-o", "state", "-j", job).split(" ")[
        0
    ]


def wait_for_end(job):
    wait_until(lambda: job not in slurm("squeue", "-hro", "%i").split())


def wait_for_array(job):
    wait_until(lambda: job not in slurm("squeue", "-ho", "%F").split())


def runs(root):
    return [Run(path.parent) for path in sorted(root.glob("*/toy*/*/summary.json"))]


def test_a_lightning_project_trains_on_two_nodes_as_it_does_here(twinstep, tmp_path):
    project = shutil.copytree(CHECKOUT / "docs/lightning", tmp_path / "project")
    short = f"--config-dir={project / 'configs'}", "schedule.steps=30", "log.every=5"
    spread = "backend.nodes=2", "backend.sharding=fsdp", "dataset.num_workers=1"
    twinstep(*short, "run.dir=here")
    twinstep(*short, *spread, SLURM, "hydra.launcher.mem_gb=2", "run.dir=there")
    assert_same(Run(tmp_path / "there"), Run(tmp_path / "here"), 1e-4)


def test_a_sweep_over_both_backends_runs_the_code_and_values_it_was_given(
    twinstep, trained, tmp_path
):
    project = shutil.copytree(PROJECT, tmp_path / "my project")
    text = 'it\'s "$HOME"; touch pwned; a=b $(touch pwned) `touch pwned`'
    arguments = ["-m", f"--config-dir={project}", "+experiment=toy", SLURM, f"model.note={text}"]
    arguments += ["backend=jax,lightning", "seed=0,1", "run.root=odd 'root'; a=$b"]
    arguments += ["hydra.launcher.setup=['echo set up']", "hydra.launcher.mem_gb=1.5"]
    assert twinstep(*arguments, DETACH).count("Queued job") == 4
    (project / "toy_torch.py").write_text("raise SystemExit('edited')")
    jobs = [run.summary["job"] for run in runs(tmp_path)]

    output = twinstep(*arguments)
    assert "0 to submit" in output
    assert [run.summary["job"] for run in runs(tmp_path)] == jobs
    for run in runs(tmp_path):
        config = yaml.safe_load((run.path / "config.yaml").read_text())
        assert (config["model"]["note"], run.summary["status"]) == (text, "finished")
        if config["seed"] == 0:
            assert_same(run, trained(*toy(f"backend={config['backend']['name']}")), 1e-6)
    assert not list(tmp_path.rglob("pwned"))
    assert all("set up" in log.read_text() for log in tmp_path.glob("*/sweeps/*/slurm/*.out"))
    printed = next(line for line in output.splitlines() if line.startswith("jax"))
    (pasted,) = shlex.split(f"run.dir={printed[printed.index(chr(39)) :]}")
    assert "nothing left to do" in twinstep(f"--config-dir={project}", pasted)


def test_a_two_node_fsdp_job(backend, twinstep, trained, tmp_path):
    arguments = toy(f"backend={backend}", experiment="toy_gan")
    twinstep(*arguments, SLURM, "backend={nodes:2,devices:2,sharding:fsdp}")
    (run,) = runs(tmp_path)
    assert_same(run, trained(*arguments), 1e-5)
    assert "NumNodes=2" in slurm("scontrol", "show", "job", run.summary["job"])


def test_a_time_limit_and_a_preemption_change_nothing(twinstep, trained, tmp_path):
    """Two trials of one array each meet the limit, are preempted, and are requeued."""
    arguments = toy("schedule.steps=300", "model.dropout=0.1", "log.every=3")
    limit = "hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=65"
    brake = tmp_path / "slow"
    brake.touch()
    slow = f"+callbacks.brake={{_target_:toy.SlowWhile,file:{brake}}}"
    sweep = Command("-m", *arguments, "backend=jax,lightning", SLURM, *limit, slow, cwd=tmp_path)

    def all_training_in_attempt(count):
        summaries = [run.summary for run in runs(tmp_path)]
        begun = [
            each["status"] == "running" and len(each["attempts"]) >= count for each in summaries
        ]
        return begun == [True, True]

    sweep.wait_for(lambda: all_training_in_attempt(2))
    urgent = slurm(
        "sbatch", "--parsable", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true"
    )
    wait_for_end(urgent)
    brake.unlink()
    sweep.wait()
    for run in runs(tmp_path):
        starts = [attempt["first_step"] for attempt in run.summary["attempts"]]
        assert len(set(starts)) >= 3
        name = run.summary["attempts"][0]["backend"]["name"]
        assert_same(run, trained(*arguments, f"backend={name}"))


def test_a_job_that_outlasts_the_warning_is_requeued_and_changes_nothing(place, trained, tmp_path):
    """In each job's first start, one write never ends, and SLURM's own warning comes."""
    limit = "hydra.launcher.timeout_min=3", "hydra.launcher.signal_delay_s=20"
    torch, two = "backend=lightning", "backend.nodes=2"
    # Each case has its settings, its trouble, and the step that the second start begins from.
    cases = {
        # Rank 0 hangs in a save that was under way, while rank 1 waits for it in a step.
        "bucket": ((torch, two), "SlowUpload,step:10", 5),
        # The save that the warning asks for hangs.
        "warned": (("backend=jax", "schedule.steps=900"), "SlowDisk,at:partial/,delay:1", 0),
        "frozen": ((torch,), "SlowDisk,at:partial/10/,freezes:true", 5),
        "export": ((torch,), "SlowDisk,at:export.partial", 20),
    }
    commands = []
    for name, (words, trouble, _) in cases.items():
        launch = [SLURM, *limit, f"+callbacks.trouble={{_target_:trouble.{trouble}}}"]
        launch += [f"run.dir={name}", f"run.root=roots/{name}", f"hydra.launcher.name={name}"]
        launch += ["checkpoint.every=5"] * (name != "warned") + [place.setting] * (name == "bucket")
        # Rounding follows the number of threads, and the reference's two ranks share one machine.
        threads = thread_share(2 if two in words else 1)
        arguments = toy("model.dropout=0.1", *words, *launch)
        commands.append(Command(*arguments, cwd=tmp_path, env=threads))
    for command, (name, (words, _, start)) in zip(commands, cases.items(), strict=True):
        command.wait()
        run = Run(tmp_path / name)
        assert "is still saving, so it leaves" in (run.path / "logs/rank-0.log").read_text()
        assert [attempt["first_step"] for attempt in run.summary["attempts"]][:2] == [0, start]
        assert (run.summary["status"], run.summary["error"]) == ("finished", None)
        here = [word.replace("nodes", "devices") for word in words]
        assert_same(run, trained(*toy("model.dropout=0.1", *here)))
    assert place.steps(Run(tmp_path / "bucket")) == ([15, 20], [15, 20])


def test_a_job_that_never_makes_progress_fails_with_advice(tmp_path):
    """Each start is warned during a step that never ends, as if it were compiling."""
    stuck = toy("backend=lightning", "model.delay=1000", "run.signal_seconds=1")
    # Without a size, submitting would prepare a batch for the plan, and be stuck too.
    launch = SLURM, "hydra.launcher.name=stuck", "hydra.launcher.mem_gb=2"
    command = Command(*stuck, *launch, cwd=tmp_path)
    for start in (1, 2, 3):
        command.wait_for(
            lambda n=start: any(len(r.summary["attempts"]) == n for r in runs(tmp_path))
        )
        (run,) = runs(tmp_path)
        slurm("scancel", "--signal=USR2", run.summary["job"])
    output = command.wait(expect=1).output
    assert "3 times without saving anything after step 0" in output
    assert "hydra.launcher.timeout_min" in run.summary["error"]
    wait_until(lambda: state(run.summary["job"]) == "FAILED", timeout=30)


def test_restarts_are_capped(twinstep, tmp_path):
    endless = toy("schedule.steps=100000", "model.delay=0.05", "hydra.launcher.max_num_timeout=0")
    command = Command(*endless, SLURM, cwd=tmp_path)
    command.wait_for(lambda: any(run.step for run in runs(tmp_path)))
    (run,) = runs(tmp_path)
    slurm("scancel", "--signal=USR2", run.summary["job"])
    assert "max_num_timeout" in command.wait(expect=1).output
    assert run.checkpoints == [run.step]


def test_a_cancelled_sweep_saves_and_stays_cancelled(twinstep, tmp_path):
    endless = toy("schedule.steps=100000", "model.delay=0.05", "seed=0,1", "backend.nodes=2")
    output = twinstep("-m", *endless, SLURM, DETACH, "hydra.launcher.array_parallelism=1")
    wait_until(lambda: any(run.step for run in runs(tmp_path)))
    twinstep(*shlex.split(output.partition("end them: twinstep ")[2]))
    waiting, started = sorted(runs(tmp_path), key=lambda run: run.step)
    wait_for_end(started.summary["job"])
    wait_until(lambda: state(started.summary["job"]) == "CANCELLED", timeout=30)
    assert (started.checkpoints, waiting.checkpoints) == ([started.step], [])
    assert {run.summary["status"] for run in runs(tmp_path)} == {"stopped"}
    assert waiting.summary["job"] not in slurm("squeue", "-hro", "%i").split()


def test_an_error_on_another_rank_fails_the_job(twinstep, tmp_path):
    arguments = toy("backend=lightning", "backend.nodes=2", "model.fault=raise")
    assert "Rank 1 failed with ZeroDivisionError" in twinstep(*arguments, SLURM, expect=1)
    (run,) = runs(tmp_path)
    wait_until(lambda: state(run.summary["job"]) == "FAILED", timeout=30)


@pytest.mark.parametrize("accounting", [True, False])
def test_a_job_that_dies_does_not_hang_the_launcher(accounting, twinstep, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ["sbatch", "srun", "squeue", "sinfo", "scontrol"] + ["sacct"] * accounting:
        (tools / name).symlink_to(shutil.which(name))
    output = twinstep(*toy("model.fault=kill"), SLURM, env={"PATH": str(tools)}, expect=1)
    assert "ended without a result" in output


def test_a_rejected_partition_leaves_no_run(twinstep, tmp_path):
    output = twinstep(*toy(SLURM, "hydra.launcher.partition=nowhere"), expect=2)
    assert "invalid partition" in output.lower()
    assert not runs(tmp_path)


def test_a_job_waits_for_the_experiment_that_it_needs(twinstep, tmp_path):
    twinstep(*toy("+needs.first={experiment:toy_gan}", "init_from=needs://first"), SLURM)
    assert [run.summary["status"] for run in runs(tmp_path)] == ["finished", "finished"]


def test_ranks_that_a_user_starts_with_srun_share_one_run(trained, tmp_path):
    launcher = ["srun", "--nodes=2", "--ntasks=2", sys.executable]
    Command(*toy("backend.sharding=fsdp"), cwd=tmp_path, prefix=launcher).wait()
    (run,) = runs(tmp_path)
    assert_same(run, trained(*toy("backend=jax")), 1e-5)


def test_an_array_prepares_videos_as_one_command_does(twinstep, tmp_path):
    for number in range(6):
        write_subtitled(tmp_path / f"videos/{number}.mkv", 8, fps=1, rate=8000)
    prepare = ["prepare", "+experiment=merlot_reserve", "dataset=videos", "dataset.root=videos"]
    command = shlex.join([sys.executable, "-m", "twinstep", *prepare, "+dataset.cache=array"])
    submit = "sbatch", "--parsable", f"--chdir={tmp_path}", "--array=1-3", "--output=%a.out"
    wait_for_array(slurm(*submit, "--mem=1G", f"--wrap={command}"))
    logs = [(tmp_path / f"{task}.out").read_text() for task in (1, 2, 3)]
    assert all(f"part {n}/3\n  2 files" in log for n, log in enumerate(logs)), logs

    joined, whole = (twinstep(*prepare, f"+dataset.cache={each}") for each in ("array", "whole"))
    assert "Preparing" not in joined and "6 files" in whole
    assert joined.splitlines()[-1] == whole.splitlines()[-1]
    array, alone = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{each}/videos/*")}
        for each in ("array", "whole")
    )
    assert array == alone and len(array) == 12
