"""Finds the code that belongs to a folder of configs, such as `src/` beside `conf/`."""

import contextlib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from twinstep.host import packages

_FOR_CONFIGS = re.compile(r"(.*[._-])?(conf|config|configuration|cfg)s?([._-].*)?", re.IGNORECASE)
_MARKER = ".project-root"
_VARIABLE = "PROJECT_ROOT"
_exported: set[str] = set()


def project_of(folder: Path) -> Path:
    """Returns the folder above one that is named for configs, and any other folder itself."""
    folder = Path(os.path.normpath(folder))
    is_marked = (folder.parent / _MARKER).exists()
    if folder == packages.CONF or not (is_marked or _FOR_CONFIGS.fullmatch(folder.name)):
        return folder
    if is_marked:
        return folder.parent
    # Configs that ship inside a package, as in `src/mypkg/conf`, belong to that package.
    return next(each for each in folder.parents if not (each / "__init__.py").exists())


def forgotten_folder(given: Sequence[str]) -> str:
    """Returns a sentence on `--config-dir` if none is `given` inside a project, or else nothing."""
    if given:
        return ""
    named = (each for each in sorted(Path().glob("[!.]*")) if _FOR_CONFIGS.fullmatch(each.name))
    for folder in (*named, Path()):
        # A run's folder has a config.yaml too, so that file is no sign in the working directory.
        signs = ["experiment/*.y*ml", "model/*.y*ml", *["config.y*ml"] * bool(folder.name)]
        with contextlib.suppress(OSError):
            if folder.resolve() != packages.CONF and any(any(folder.glob(each)) for each in signs):
                return f"To use this project's configs, add --config-dir {shlex.quote(str(folder))}"
    return ""


def import_roots(folders: Iterable[str]) -> list[str]:
    """Returns the config folders, their projects, and the projects' `src/`."""
    projects = [project_of(Path(each)) for each in folders]
    sources = [each / "src" for each in projects if (each / "src").is_dir()]
    return list(dict.fromkeys(map(str, [*folders, *projects, *sources])))


def make_importable(folders: Iterable[str]) -> None:
    """Puts the import roots on `sys.path`, which ranks, workers and jobs all inherit."""
    for folder in folders:
        project = project_of(Path(folder))
        if folder not in sys.path:
            sys.path.insert(0, folder)
        # These come last, because a project's `profile.py` or `src/types.py` must hide nothing.
        sys.path += [root for root in import_roots([folder]) if root not in sys.path]
        if (project / _MARKER).exists():
            _export(project)
    importlib.invalidate_caches()  # A notebook may have just written a module.


def _export(project: Path) -> None:
    """Sets the variable that rootutils would, in the `train.py` that Twinstep does not run."""
    if os.environ.get(_VARIABLE) in (None, *_exported):
        os.environ[_VARIABLE] = str(project)
        _exported.add(str(project))
