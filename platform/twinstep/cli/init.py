"""Implements `twinstep init DIR`, which writes a small project that runs."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.config.validation import absolute_path
from twinstep.errors import UsageError, listing

_PROJECT = Path(__file__).with_name("new-project")
# Under its real name, this file would apply to Twinstep's own repository and wheel.
_RENAMED = {"gitignore": ".gitignore"}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep init", description="Writes a project that runs.")
    parser.add_argument("folder", metavar="DIR", help="a new folder, or one without these files")
    folder = Path(absolute_path(parser.parse_args(arguments).folder, "DIR"))
    files = _files()
    if taken := [
        name for name in files if (folder / name).exists() or (folder / name).is_symlink()
    ]:
        raise UsageError(
            f"{folder} already has {listing(taken)}, so nothing was written. Name another folder."
        )
    try:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, source in files.items():
            (folder / name).write_bytes(source.read_bytes())
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be written: {error.strerror}.") from None
    terminal.say(f"Wrote {listing(files, len(files))}. To train:\n")
    terminal.say(f"  cd {shlex.quote(str(folder))}\n  twinstep --config-dir conf")
    return 0


def _files() -> dict[str, Path]:
    """Returns the project's files by their names, without the bytecode that pip adds."""
    paths = (each for each in _PROJECT.rglob("*") if each.is_file() and each.suffix != ".pyc")
    names = {str(path.relative_to(_PROJECT)): path for path in sorted(paths)}
    return {_RENAMED.get(name, name): path for name, path in names.items()}
