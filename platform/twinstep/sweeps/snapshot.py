"""Copies the code as it is at submission, for jobs that start later."""

import hashlib
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from twinstep.errors import UsageError
from twinstep.host import files, packages
from twinstep.runs import provenance

LIMIT_BYTES = 200 * 2**20
_RESOURCES = (".json", ".yaml", ".yml", ".toml", ".txt", ".csv", ".tsv")
_LARGEST_RESOURCE = 2**20


def snapshot(parent: Path, user_folders: Sequence[str]) -> list[str]:
    """Copies the code below `parent`, and returns the import path that finds the copy first."""
    chosen: dict[str, Path] = {}
    for root in reversed(_user_roots(user_folders)):
        chosen |= {str(path.relative_to(root)): path for path in _code_below(root)}
    for root in packages.own_packages().values():
        own = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
        chosen |= {str(path.relative_to(root.parent)): path for path in own}
    if (size := sum(path.stat().st_size for path in chosen.values())) > LIMIT_BYTES:
        raise UsageError(
            f"The code to copy for the jobs is {size // 2**20} MiB, and the limit is "
            f"{LIMIT_BYTES // 2**20}. Give --config-dir a folder that holds only your project."
        )
    digest, partial = hashlib.sha256(), parent / f".partial-{secrets.token_hex(4)}"
    for name, path in sorted(chosen.items()):
        content = path.read_bytes()
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).write_bytes(content)
    copy = parent / digest.hexdigest()[:12]
    if not copy.exists():
        partial.rename(copy)
    files.remove(partial)
    return [str(copy), *(str(Path(each).absolute()) for each in sys.path)]


def _user_roots(folders: Iterable[str]) -> list[Path]:
    """Returns the config folders, and every folder that a user's module was imported from."""
    roots = {Path(folder) for folder in folders}
    for name, path in provenance.source_files().items():
        if not packages.is_own(name.partition("/")[0]) and not name.startswith("hydra_plugins/"):
            roots.add(path.parents[name.count("/")])
    order = [Path(each).absolute() for each in sys.path]
    return sorted(roots, key=lambda root: order.index(root) if root in order else len(order))


def _code_below(folder: Path) -> Iterator[Path]:
    """Follows only folders that hold Python files, and so never walks a dataset or a run."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "platform" or packages.is_installed(path):
            continue
        if path.is_dir():
            if path.name.isidentifier() and not path.is_symlink() and any(path.glob("*.py")):
                yield from _code_below(path)
        elif path.is_file() and (path.suffix == ".py" or _is_small_resource(path)):
            yield path


def _is_small_resource(path: Path) -> bool:
    return path.suffix in _RESOURCES and path.stat().st_size <= _LARGEST_RESOURCE
