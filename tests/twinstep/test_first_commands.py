"""Tests what a newcomer types before training anything."""

from importlib import metadata

from twinstep.cli.main import run
from twinstep.host import packages


def test_the_version_is_twinsteps_own(capsys):
    assert run(["--version"]) == 0
    ours, hydras, libraries = capsys.readouterr().out.splitlines()
    assert ours == f"twinstep {metadata.version('twinstep')}"
    assert hydras == f"Hydra {metadata.version('hydra-core')}"
    assert f"torch {metadata.version('torch')}" in libraries


def test_the_list_of_groups_fits_a_terminal_and_names_every_option(capsys):
    assert run(["list"]) == 0
    _, groups = capsys.readouterr().out.split("\n\n")
    assert max(map(len, groups.splitlines())) <= 100
    shipped = {path.stem for path in packages.CONF.glob("dataset/*.yaml")}
    assert shipped and shipped <= set(groups.replace(",", " ").split())
