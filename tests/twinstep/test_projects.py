"""Tests projects that were laid out for Hydra, and the one that `twinstep init` writes."""

import os
import re
import shlex
import sys
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig

from commands import Command, Run
from twinstep import UsageError
from twinstep.cli.main import run
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised
from twinstep.host import redaction
from twinstep.runs.identity import base_folder
from twinstep.sweeps.snapshot import snapshot

pytestmark = pytest.mark.system
FILES = {
    ".project-root": "",
    "data/download.py": "",
    "data/rows.csv": "1,2",
    "venv/lib/site.py": "",
    "colorsys.py": "raise AssertionError('This hides the standard library.')",
    "src/yaml.py": "raise AssertionError('This hides a library.')",
    "src/models/net.py": """
        class Net:
            def __init__(self, width: int = 1, note: str = "", **more): ...
    """,
    "src/shelf/__init__.py": """
        class Rows:
            def __init__(self, data_dir: str = "data/", batch_size: int = 8): ...
            def train_dataloader(self): ...
    """,
    "configs/model/net.yaml": "{_target_: src.models.net.Net, width: '${vars.width}'}",
    "configs/data/rows.yaml": "{_target_: shelf.Rows, data_dir: '${paths.data_dir}'}",
    "configs/data/big.yaml": "{defaults: [rows], batch_size: 64}",
    "configs/paths/default.yaml": """
        root_dir: ${oc.env:PROJECT_ROOT}
        data_dir: ${paths.root_dir}/data/
        output_dir: ${hydra:runtime.output_dir}
        work_dir: ${hydra:runtime.cwd}
        scratch: ${oc.env:NOT_SET_ANYWHERE}
    """,
    "configs/trainer/default.yaml": "default_root_dir: ${paths.output_dir}",
    "configs/callbacks/default.yaml": "bar: {_target_: lightning.pytorch.callbacks.Timer}",
    "configs/debug/fast.yaml": "# @package _global_\ntrainer: {fast_dev_run: true}",
    "configs/hydra/default.yaml": "defaults: [{override job_logging: colorlog}]",
    "configs/experiment/wide.yaml": "# @package _global_\nvars: {width: 9}",
    "configs/experiment/whole.yaml": """
        # @package _global_
        defaults: [/model: net, /data@dataset: rows, /paths: default]
        vars: {width: 5}
    """,
    "configs/train.yaml": """
        defaults: [_self_, data: rows, model: net, callbacks: default, trainer: default,
                   paths: default, hydra: default, experiment: null, debug: null]
        task_name: train
        ckpt_path: null
    """,
    "configs/twinstep.yaml": """
        defaults: [/model: net, /data@dataset: rows, /paths: default]
        vars: {width: 2, spare: 0}
    """,
    "configs/listed.yaml": "defaults: [twinstep, _self_, experiment: null, debug: null]",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(textwrap.dedent(text))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # An earlier `--cfg` leaves one.
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(os.environ):
        os.environ.pop("PROJECT_ROOT", None)
        yield tmp_path / "project"
    for name in [each for each in sys.modules if each.partition(".")[0] in ("src", "shelf")]:
        del sys.modules[name]


def compose(*overrides, name="twinstep", folders=()):
    composer = Composer(["project/configs", *folders], name)
    return composer.config([normalised(line) for line in overrides])


def test_a_primary_config_of_the_users_has_our_groups(project):
    config = compose("backend=lightning", "optimizer=sgd", "tracker=wandb", name="twinstep.yaml")
    assert (config.backend.name, config.optimizer.name) == ("lightning", "sgd")
    assert config.tracker.wandb and compose("schedule=warmup_cosine").schedule.phases
    assert config.dataset.settings["data_dir"] == f"{project}/data/"
    assert compose("data@dataset=big").dataset.settings["batch_size"] == 64
    assert compose("+experiment=whole", name="config").model.settings["width"] == 5


@pytest.mark.parametrize("name", ["twinstep", "listed"])
def test_experiments_and_debugging_work_whether_or_not_they_are_listed(name):
    for line in ("experiment=wide", "+experiment=wide"):
        config = compose(line, name=name)
        assert (config.run.experiment, config.model.settings["width"]) == ("wide", 9)
    assert compose("debug=fast", name=name).debug == "fast"


def test_the_last_of_several_folders_is_searched_first(tmp_path):
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine/data/rows.yaml").write_text("{_target_: shelf.Rows, batch_size: 3}")
    assert compose(folders=["mine"]).dataset.settings["batch_size"] == 3


def test_only_what_a_free_entry_resolves_to_names_the_run(tmp_path):
    assert base_folder(compose("vars.width=7")) == base_folder(compose("model.width=7"))
    assert base_folder(compose("vars.width=7")) != base_folder(compose())
    assert compose("model.note=${paths.work_dir}").model.settings["note"] == str(tmp_path)
    assert compose("paths.root_dir=2024_03").dataset.settings["data_dir"] == "2024_03/data/"


def test_a_secret_is_followed_through_vars():
    os.environ["MY_TOKEN"] = "abc"
    compose("vars.key=${oc.env:MY_TOKEN}", "model.note=${vars.key}")
    assert "<secret:MY_TOKEN" in redaction.hidden({"model": {"note": "abc"}})["model"]["note"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vars.widht=3", "no effect.*Did you mean vars.width"),
        ("vars.spare=3", "no setting refers to"),
        ("model.note=${paths.output_dir}", r"model.note: \$\{hydra:runtime.output_dir\} has no"),
        ("model.note=${paths.scratch}", "model.note: .*NOT_SET_ANYWHERE"),
        ("trainer=default", "schedule.steps.*docs/lightning.md"),
        ("data=big", "data@dataset="),
        ("width=3", "under `vars`"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        compose(line)


def test_the_templates_own_keys_are_all_explained():
    with pytest.raises(UsageError, match=r"docs/lightning\.md") as refusal:
        compose(name="train")
    named = set(re.findall(r"(\S+) is not a setting", str(refusal.value)))
    assert named == {"task_name", "ckpt_path", "data", "trainer", "callbacks.bar"}


def test_hydras_flags_work_under_it(capsys):
    flags = ["--config-path", "project/configs", "-cn", "twinstep"]
    assert run([*flags, "--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["width"] == 2
    assert run([*flags, "hydra/launcher=slurm", "--cfg", "hydra"]) == 0
    assert "SlurmLauncher" in capsys.readouterr().out
    assert run(["plan", *flags[:-1], "twinstp", "seed=1"]) == 2
    assert "Did you mean twinstep?" in capsys.readouterr().err


def test_a_sweep_copies_the_code_and_nothing_else(project, tmp_path):
    compose()
    copy = Path(snapshot(tmp_path / "code", [str(project / "configs")])[0])
    for name in ("src/models/net.py", "shelf/__init__.py"):
        assert (copy / name).resolve().is_relative_to(copy) and (copy / name).is_file()
    assert not (copy / "data/rows.csv").resolve().is_relative_to(copy)
    assert (copy / "venv").is_symlink() and not (copy / "yaml.py").exists()


def test_the_project_hides_no_library(project):
    compose()
    assert not PathFinder.find_spec("colorsys").origin.startswith(str(project))


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/README.md").write_text("mine")
    assert run(["init", "new"]) == 2 and "already has README.md" in capsys.readouterr().err
    assert [each.read_text() for each in (tmp_path / "new").iterdir()] == ["mine"]
    assert run(["init", "new/README.md"]) == 2


def test_a_new_project_runs_the_commands_that_it_prints(tmp_path):
    *_, move, first = Command("init", "my study", cwd=tmp_path).wait().output.splitlines()
    folder = Path(shlex.split(move)[1])
    listed = re.findall(r"^twinstep .*", (folder / "README.md").read_text(), re.M)
    for line in (first, *listed):
        Command(*shlex.split(line, comments=True)[1:], cwd=folder).wait()
    assert Run(folder / "narrow").curve("eval/accuracy")[-1] > 0.95

    spread = "backend.devices=2", "dataset.workers=1", "schedule.steps=10"
    Command(f"--config-dir={folder}/conf", "-m", "vars.width=4", *spread, cwd=tmp_path).wait()
    (folder / "conf/config.yaml").write_text("defaults: [model: '???']\ntrainer: {}")
    Command("eval", "narrow", "--config-dir=conf", cwd=folder).wait()
    (folder / "conf/config.yaml").unlink()
    stored = Command("run.dir=narrow", "--config-dir=conf", "vars.width=8", cwd=folder)
    assert "stored config holds only" in stored.wait(expect=2).output


def test_a_primary_config_serves_other_commands_and_debugging_keeps_a_runs_settings(twinstep):
    twinstep("init", "new")
    own = "--config-dir=new/conf"
    twinstep("doctor", own)
    assert "would start" in twinstep("plan", own)
    twinstep(own, "optimizer.lr=0.5", "run.dir=hot", "run.stop_at=5")
    again = own, "run.dir=hot", "debug=nan", "run.stop_at=6"
    assert "optimizer.lr: 0.5 →" in twinstep(*again, expect=2)
    assert "from step 5" in twinstep(*again, "optimizer.lr=0.5")
