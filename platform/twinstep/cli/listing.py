"""Implements `twinstep list`, which shows the experiments and config groups."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.cli import options
from twinstep.config import projects
from twinstep.config.composer import Composer
from twinstep.host import packages

_OPTIONS_WIDTH = 80


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep list", description="Lists the experiments and config groups."
    )
    options.add_config_dir(parser)
    flags = parser.parse_args(arguments)
    composer = Composer(flags.config_dir, flags.config_name)
    roots = [*map(Path, reversed(composer.folders)), packages.CONF]
    experiments = composer.get_group_options("experiment")
    terminal.table(["+experiment=", ""], [[name, _purpose(roots, name)] for name in experiments])
    terminal.say("")
    groups = sorted(set(composer.list_groups("")) - {"experiment", "hydra", "__pycache__"})
    choices = {group: composer.get_group_options(group) for group in groups}
    for group in ("hydra/launcher", "hydra/sweeper"):
        choices[group] = sorted(
            path.stem for root in roots for path in root.glob(f"{group}/*.yaml")
        )
    rows = [row for group, names in choices.items() for row in _wrapped(group, names)]
    terminal.table(["group", "options"], rows)
    if hint := projects.forgotten_folder(composer.folders):
        terminal.say(f"\nThese are only the built-in configs. {hint}")
    return 0


def _wrapped(group: str, names: Sequence[str]) -> list[list[str]]:
    """Returns a group's rows, since one row with all its options would overflow a terminal."""
    lines = textwrap.wrap(
        ", ".join(names), _OPTIONS_WIDTH, break_long_words=False, break_on_hyphens=False
    )
    return [["" if index else group, line] for index, line in enumerate(lines)]


def _purpose(roots: Sequence[Path], name: str) -> str:
    """Returns the first comment in an experiment's file."""
    paths = (root / "experiment" / f"{name}.yaml" for root in roots)
    path = next(filter(Path.is_file, paths), None)
    lines = path.read_text("utf-8-sig", errors="replace").splitlines() if path else []
    comments = (
        line.lstrip("# ") for line in lines if line.startswith("#") and "@package" not in line
    )
    return next(comments, "")
