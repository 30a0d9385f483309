"""What people wrote and ran with a release works with today's core and backends."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from commands import CHECKOUT, Command, Run, assert_same, train
from pictures import noise, write
from released import SYSTEMS

pytestmark = pytest.mark.system
RELEASES = ["2581d6d"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The files of a release."""
    git = "git", "-C", CHECKOUT
    if subprocess.run([*git, "cat-file", "-e", request.param], capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", request.param])
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def with_packages_of(release, *roots):
    """Options for a command that imports these source roots from the release."""
    return {"cold": True, "env": {"PYTHONPATH": os.pathsep.join(str(release / r) for r in roots)}}


def only_run_in(folder):
    (summary,) = folder.glob("runs/**/summary.json")
    return Run(summary.parent)


def source_files(run, attempt):
    return (run.path / "source" / f"{run.summary['attempts'][attempt]['source']}.json").read_text()


def test_the_same_command_continues_a_stopped_run(release, backend, tmp_path):
    project = f"--config-dir={release}/tests/support/project"
    command = project, "+experiment=toy_gan", f"backend={backend}", "model.dropout=0.2"
    old = with_packages_of(release, "platform", "backends")
    Command(*command, "run.stop_at=7", cwd=tmp_path, **old).wait()
    assert "from step 7" in Command(*command, cwd=tmp_path).wait().output

    run = only_run_in(tmp_path)
    assert source_files(run, 0) != source_files(run, 1), "Both attempts ran the same code."
    assert_same(run, train(tmp_path / "unbroken", *command))


def test_a_run_whose_split_leaks_keeps_it_and_is_warned(release, tmp_path):
    rows = "".join(f"{n}.png,wording {k}\n" for n in range(20) for k in range(3))
    write(tmp_path / "set", {f"{n}.png": noise(n) for n in range(20)})
    write(tmp_path / "set", {"captions.csv": "image,caption\n" + rows})
    command = ["+experiment=mae_resnet", "backend=lightning", "model.base_channels=8"]
    command += ["model.layers=[1,1,1,1]", "schedule.steps=10", "schedule.batch_size=8"]
    command += ["dataset=captioned", "dataset.root=set", "dataset.image_size=16"]
    command += [f"dataset.cache={tmp_path}/cache"]
    old = with_packages_of(release, "platform", "backends", "experiments")
    Command(*command, "run.stop_at=4", cwd=tmp_path, **old).wait()
    data = only_run_in(tmp_path).summary["data"]
    output = Command(*command, cwd=tmp_path).wait().output
    assert "from step 4" in output and "keeps the split that it began with" in output
    assert only_run_in(tmp_path).summary["data"] == data


def test_the_tutorial_runs_unchanged(release, tmp_path):
    project = shutil.copytree(release / "docs/tutorial", tmp_path / "project")
    for line in re.findall(r"^twinstep (.*)$", (release / "docs/tutorial.md").read_text(), re.M):
        Command(*shlex.split(line), cwd=project).wait()
    runs = [Run(path.parent).summary for path in project.rglob("summary.json")]
    assert len(runs) == 7
    assert min(run["metrics"]["eval_ema/accuracy"] for run in runs) > 0.9


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_zoo_runs_unchanged(release, system, tmp_path):
    """Its torch twins train. Its Flax twins are traced, since compiling them takes minutes."""
    old = with_packages_of(release, "experiments")
    command = [f"+experiment={system}", "log.every=1", "run.stop_at=3"]
    if system == "infinity":
        command += ["needs.tokenizer.overrides=['backend=lightning','schedule.steps=2']"]
    Command("plan", *command, "backend=jax", cwd=tmp_path, **old).wait()
    run = train(tmp_path / "run", *command, "backend=lightning", **old)
    assert len(run.curve()) == 3
    assert "twinstep_zoo" in source_files(run, 0)


def test_optimised_jax_steps_give_the_releases_numbers_bit_for_bit(release, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "XLA_FLAGS", ""
    )  # The other tests leave XLA's optimiser and our options off.
    project = f"--config-dir={release}/tests/support/project"
    command = project, "+experiment=toy", "backend=jax", "model.dropout=0.2"
    old = train(tmp_path / "old", *command, **with_packages_of(release, "platform", "backends"))
    new = train(tmp_path / "new", *command, cold=True)
    assert list(new.curve("train/loss")) == list(old.curve("train/loss"))
