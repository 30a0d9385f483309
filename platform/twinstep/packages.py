"""Where Twinstep's own code lies, in a checkout or installed."""

import functools
import sysconfig
from pathlib import Path

CORE = Path(__file__).resolve().parent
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
    """Whether a file came with Python or from an installed package."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or path.is_relative_to(sysconfig.get_path("stdlib"))
