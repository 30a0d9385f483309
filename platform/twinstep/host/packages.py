"""Finds Twinstep's own code, in a checkout or installed, and tells it from libraries."""

import csv
import functools
import sysconfig
from importlib import metadata
from pathlib import Path

CORE = Path(__file__).resolve().parents[1]
_IN_CHECKOUT = not (CORE / "conf").is_dir()
CONF = CORE.parents[1] / "conf" if _IN_CHECKOUT else CORE / "conf"


@functools.cache
def own_packages() -> dict[str, Path]:
    roots = [CORE.parent]
    if _IN_CHECKOUT:
        roots += [CORE.parents[1] / "backends", CORE.parents[1] / "experiments"]
    found = (path.parent for root in roots for path in root.glob("twinstep*/__init__.py"))
    return {path.name: path for path in found}


def is_own(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] in own_packages()


def is_library(path: Path) -> bool:
    """Says whether a file came with Python or from an installed package."""
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(map(is_installed, (path, *path.parents)))


def is_installed(path: Path) -> bool:
    """Says whether pip put this package or module here, as `pip install --target` can anywhere."""
    return path.name in _installed_in(path.parent)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    records = (each.read_text("RECORD") for each in metadata.distributions(path=[str(folder)]))
    lines = (line for record in records if record for line in record.splitlines())
    return frozenset(Path(row[0]).parts[0] for row in csv.reader(lines) if row)
