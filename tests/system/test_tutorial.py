import re
import shlex
import shutil

import numpy as np
import pytest

from commands import CHECKOUT, Command, Run

TUTORIAL = CHECKOUT / "docs/tutorial"


@pytest.mark.system
def test_every_command_of_the_tutorial_works(tmp_path):
    project = shutil.copytree(TUTORIAL, tmp_path / "project")
    commands = re.findall(r"^twinstep (.*)$", TUTORIAL.with_suffix(".md").read_text(), re.M)
    output = "".join(Command(*shlex.split(each), cwd=project).wait().output for each in commands)
    runs = [Run(path.parent).summary for path in project.rglob("summary.json")]
    assert len(runs) == 7
    assert min(run["metrics"]["eval_ema/accuracy"] for run in runs) > 0.9
    assert sum("eval/worst_loss" in run["metrics"] for run in runs) == 1
    assert "from step 100" in output
    assert output.count("The loss is below 0.5") == 1


@pytest.mark.system
def test_the_example_for_those_who_come_from_lightning_works(tmp_path):
    project = shutil.copytree(CHECKOUT / "docs/lightning", tmp_path / "project")
    page = (CHECKOUT / "docs/lightning.md").read_text()
    assert (project / "configs/config.yaml").read_text() in page
    commands = re.findall(r"^twinstep (.*)$", page, re.M)
    output = "".join(Command(*shlex.split(each), cwd=project).wait().output for each in commands)
    runs = [Run(path.parent).summary for path in project.rglob("summary.json")]
    assert sorted(run["step"] for run in runs) == [3, 160, 160, 160]
    assert min(run["metrics"]["eval/accuracy"] for run in runs if run["step"] > 3) > 0.9
    assert "from step 50" in output
    assert np.load(project / "digits.npy").shape == (269,)


@pytest.mark.parametrize("name", ["torch", "flax"])
def test_a_model_is_short(name):
    files = TUTORIAL / f"{name}_mlp.py", TUTORIAL / f"experiment/{name}_spirals.yaml"
    assert sum(len(file.read_text().splitlines()) for file in files) < 60


def test_a_flax_model_names_its_backend(twinstep):
    arguments = f"--config-dir={TUTORIAL}", "+experiment=flax_spirals", "backend=lightning"
    assert "is not written for backend=lightning. Use backend=jax" in twinstep(*arguments, expect=2)


@pytest.mark.system
def test_one_device_starts_without_lightning_and_the_compiler(tmp_path):
    words = f"--config-dir={TUTORIAL}", "+experiment=torch_spirals", "run.stop_at=1"
    run = Command(*words, cwd=tmp_path, cold=True, env={"PYTHONVERBOSE": "1"}).wait()
    logs = run.output + "".join(each.read_text() for each in tmp_path.rglob("rank-0.log"))
    imported = set(re.findall(r"^import '([\w.]+)'", logs, re.M))
    assert "twinstep_lightning.step" in imported
    assert not imported & {"lightning", "jax", "torch._dynamo"}
