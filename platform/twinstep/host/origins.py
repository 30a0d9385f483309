"""Lets modules that run from a sweep's copy of the code find what lies beside the originals."""

import json
import sys
from importlib import machinery
from pathlib import Path
from types import ModuleType

ORIGINS = ".origins.json"
"""Names the file in a copy that maps each of the user's files to its original."""


def keep_original_paths() -> None:
    """Gives modules from the copy their original's `__file__`, from which people find their data.

    Does nothing outside a copy, or if the copy holds settings that the originals no longer have.
    """
    if not (origins := _origins()) or edited_resources():
        return

    class Loader(machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            module.__file__ = str(origins.get(Path(self.path), self.path))
            super().exec_module(module)

    def finder(folder: str) -> machinery.FileFinder:
        if not Path(folder).is_relative_to(copy):
            raise ImportError(folder)
        extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        return machinery.FileFinder(folder, extensions, (Loader, machinery.SOURCE_SUFFIXES))

    copy = sys.path[0]
    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.pop(copy, None)


def edited_resources() -> list[Path]:
    """Lists the originals that are gone, and those that are not code and differ from their copy."""
    return [
        original
        for copied, original in _origins().items()
        if not original.is_file()
        or (original.suffix != ".py" and original.read_bytes() != copied.read_bytes())
    ]


def _origins() -> dict[Path, Path]:
    if not (record := Path(sys.path[0], ORIGINS)).is_file():
        return {}
    listed = json.loads(record.read_text(encoding="utf-8"))
    return {record.parent / name: Path(original) for name, original in listed.items()}
