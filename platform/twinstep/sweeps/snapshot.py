"""Copies the code as it is at submission, for jobs that start later."""

import hashlib
import json
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from twinstep.config.projects import import_roots, project_of
from twinstep.errors import UsageError
from twinstep.host import files, packages
from twinstep.host.origins import ORIGINS
from twinstep.runs import provenance

LIMIT_BYTES = 200 * 2**20
_RESOURCES = (".json", ".yaml", ".yml", ".toml", ".txt", ".csv", ".tsv")
_LARGEST_RESOURCE = 2**20


def snapshot(parent: Path, user_folders: Sequence[str]) -> list[str]:
    """Copies the code below `parent`, and returns the import path that finds the copy first.

    The copy records where each file came from, and links whatever else lies beside the code.
    """
    found: dict[str, Path] = {}
    imported = _imported_files()
    projects = {project_of(Path(each)) for each in user_folders} - set(map(Path, user_folders))
    code = {folder for path in imported.values() for folder in path.parents}
    for root in reversed(_user_roots(user_folders, imported)):
        entries = _entries_below(root, code, is_project=root in projects)
        names = {path.relative_to(root): path for path in entries}
        hidden = {top for top in {name.parts[0] for name in names} if _is_hidden(root / top)}
        found |= {str(name): path for name, path in names.items() if name.parts[0] not in hidden}
    chosen = {name: path for name, path in found.items() if _is_code(path)}
    origins = json.dumps({name: str(path.absolute()) for name, path in chosen.items()})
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
    for name, path in sorted(found.items(), reverse=True):
        if not (partial / name).exists() and not parent.resolve().is_relative_to(path.resolve()):
            digest.update(os.fsencode(f"{name}\0{path}\0"))
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).symlink_to(path)
    digest.update(origins.encode())
    (partial / ORIGINS).write_text(origins, encoding="utf-8")
    copy = parent / digest.hexdigest()[:12]
    if not copy.exists():
        partial.rename(copy)
    files.remove(partial)
    return [str(copy), *(str(Path(each).absolute()) for each in sys.path)]


def _imported_files() -> dict[str, Path]:
    return {
        name: path
        for name, path in provenance.source_files().items()
        if not packages.is_own(name.partition("/")[0]) and not name.startswith("hydra_plugins/")
    }


def _user_roots(folders: Sequence[str], imported: dict[str, Path]) -> list[Path]:
    """Returns the folders' import roots, and every folder that a user's module came from."""
    roots = set(map(Path, import_roots(folders)))
    roots |= {path.parents[name.count("/")] for name, path in imported.items()}
    order = [Path(each).absolute() for each in sys.path]
    return sorted(roots, key=lambda root: order.index(root) if root in order else len(order))


def _entries_below(folder: Path, code: set[Path], is_project: bool = False) -> Iterator[Path]:
    """Enters only folders that hold Python files, and so never walks a dataset or a run.

    `code` has the folders on the way to imported files. At the top of a project a script is not
    enough, since `data/` often has one.
    """
    for path in sorted(folder.iterdir()):
        if path.name in ("platform", "__pycache__", ".git") or packages.is_installed(path):
            continue
        pattern = "__init__.py" if is_project else "*.py"
        may_be_package = path.name.isidentifier() and not path.is_symlink() and path.is_dir()
        if may_be_package and (path in code or path.name == "src" or any(path.glob(pattern))):
            yield from _entries_below(path, code)
        else:
            yield path


def _is_hidden(entry: Path) -> bool:
    """Says whether a library of this name comes first. In the copy, the entry would hide it."""
    name = entry.name.removesuffix(".py")
    origin = name.isidentifier() and getattr(PathFinder.find_spec(name), "origin", None)
    is_module = entry.suffix == ".py" or (entry / "__init__.py").exists()
    return bool(origin and is_module and packages.is_library(Path(origin)))


def _is_code(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    is_resource = path.suffix in _RESOURCES and path.stat().st_size <= _LARGEST_RESOURCE
    return path.suffix == ".py" or is_resource
