"""Each use of a library's private API still does what it did in the version that it was read in."""

import shlex

import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import OmegaConf

from commands import CHECKOUT
from twinstep.config import hydra_internals
from twinstep.sweeps import internals


def parsed(*words):
    return OverridesParser.create().parse_overrides(list(words))


def test_the_loader_searches_users_folders_in_order_and_reads_them_our_way(tmp_path):
    folders = [tmp_path / name for name in ("first", "second", "own")]
    for folder in folders:
        (folder / "group").mkdir(parents=True)
        (folder / "group/shared.yaml").write_text(f"# @package _global_\nhome: {folder.name}")
    (tmp_path / "own/config.yaml").write_text("defaults: [_self_, {group: shared}]\nsize: 1")

    def read(path):
        text = path.read_text() + "\nread_by: us"
        return text, OmegaConf.create(text)

    loader = hydra_internals.ConfigLoader(folders[2], [str(each) for each in folders[:2]], read)
    config = loader.load_configuration("config", [], RunMode.RUN)
    assert (config.home, config.read_by, config.size) == ("first", "us", 1)


def test_a_key_is_deleted_only_if_it_has_the_given_value():
    config = OmegaConf.create({"a": {"b": 1, "c": 2}})
    hydra_internals.delete_key(config, *parsed("~a.b"))
    with pytest.raises(ConfigCompositionException):
        hydra_internals.delete_key(config, *parsed("~a.c=3"))
    assert config == {"a": {"c": 2}}


def test_a_grid_varies_its_last_key_first():
    assert hydra_internals.combinations(parsed("a=1,2", "b=range(2)")) == [
        ["a=1", "b=0"],
        ["a=1", "b=1"],
        ["a=2", "b=0"],
        ["a=2", "b=1"],
    ]


def test_hydras_flags_are_parsed_and_its_application_shows_the_config(capsys):
    flags = hydra_internals.argument_parser().parse_args(["-m", "--cfg", "job", "+seed=3"])
    assert (flags.multirun, flags.cfg, flags.overrides) == (True, "job", ["+seed=3"])
    loader = hydra_internals.ConfigLoader(CHECKOUT / "conf", [], read=None)
    hydra_internals.application(loader).show_cfg("config", ["++seed=3"], "job", None)
    assert "seed: 3" in capsys.readouterr().out


def test_a_batch_script_is_written_without_slurm(tmp_path):
    lines = internals.batch_script("echo hello", tmp_path, nodes=3, time=7).splitlines()
    assert {"#SBATCH --nodes=3", "#SBATCH --time=7"} <= set(lines)
    assert any(shlex.split(line)[-2:] == ["echo", "hello"] for line in lines if "srun" in line)


def test_another_process_can_finish_a_running_trial():
    study = optuna.create_study()
    asked = study.ask().suggest_float("rate", 0, 1)
    trial = internals.running_trial(study, study.trials[0])
    study.tell(trial, 0.5)
    assert (trial.params, study.best_value) == ({"rate": asked}, 0.5)
