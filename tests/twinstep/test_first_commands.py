"""Tests what a newcomer types before training anything."""

import shlex
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from twinstep.cli.main import run
from twinstep.errors import UsageError, import_extra, install_command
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


def test_help_prints_what_the_bare_command_does(capsys):
    assert run([]) == 0
    bare = capsys.readouterr().out
    assert run(["help"]) == 0 and capsys.readouterr().out == bare


@pytest.mark.parametrize("typed", ["list", "+experiment=five_arms", "vars.width=32"])
def test_inside_a_project_a_forgotten_config_dir_is_named(typed, tmp_path, monkeypatch, capsys):
    def said_in(folder):
        monkeypatch.chdir(folder)
        capsys.readouterr()
        run([typed])
        return "".join(capsys.readouterr())

    assert run(["init", str(tmp_path / "new")]) == 0
    assert "add --config-dir conf\n" in said_in(tmp_path / "new")
    assert "--config-dir" not in said_in(tmp_path) + said_in(packages.CONF.parent)


def test_a_missing_extra_is_installed_by_its_packages_names_without_a_checkout():
    project = tomllib.loads((packages.CONF.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    with pytest.raises(UsageError, match=r"absent is not installed.* extra peft") as raised:
        import_extra("absent", "peft")
    named = shlex.split(str(raised.value).partition("pip install ")[2])
    expected = extras["peft"][0], *extras["transformers"]
    assert set(map(Requirement, named)) == set(map(Requirement, expected))
    assert "'jax[cuda13]" in (both := install_command("cuda", "torch")) and "'torch" in both
    assert install_command("unknown") == "pip install '.[unknown]' in Twinstep's checkout"
