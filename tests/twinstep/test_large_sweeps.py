"""A grid beyond the limit is refused without being listed, and one within it is composed once."""

import pytest

from commands import PROJECT, toy
from twinstep.cli.main import run
from twinstep.config.composer import Composer
from twinstep.config.hydra_internals import ConfigLoader
from twinstep.sweeps.grid import GridSettings, expand, make_trials


@pytest.mark.parametrize("command", [[], ["plan"]])
@pytest.mark.parametrize("values", ["range(1000000000000)", "shuffle(range(0,1,1e-15))"])
def test_a_huge_range_is_refused(command, values, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run([*command, "-m", *toy(f"seed={values}")]) == 2
    assert "must have 1 to 1000" in capsys.readouterr().err


def test_the_limit_itself_is_allowed():
    assert len(expand(["seed=range(100)", "optimizer.lr=range(0,1,0.1)"], GridSettings())) == 1000


def test_files_are_merged_once_for_all_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls, load = [], ConfigLoader.load_configuration
    monkeypatch.setattr(ConfigLoader, "load_configuration", lambda *a: calls.append(a) or load(*a))
    grid = expand(["+experiment=toy", "seed=range(10)"], GridSettings())
    trials = make_trials(Composer([str(PROJECT)]), grid)
    assert [trial.config.seed for trial in trials] == list(range(10))
    assert len(calls) == 2, "once for the values, and once for their spelling"
