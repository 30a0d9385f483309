"""Resolves settings that name another experiment's export, as `needs://NAME`."""

from pathlib import Path
from typing import Any

from twinstep.config.schema import Config
from twinstep.config.validation import from_dict
from twinstep.runs.folder import RunFolder

NEEDS = "needs://"


def with_exports(stored: dict[str, Any], only_existing: bool = False) -> Config:
    """Builds a stored config, with each `needs://NAME` replaced by the path of that export.

    Every need must already name its run folder.
    """

    def filled(value: object) -> object:
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        if not (isinstance(value, str) and value.startswith(NEEDS)):
            return value
        export = RunFolder(Path(stored["needs"][value.removeprefix(NEEDS)]["run"])).export
        return value if only_existing and not export.is_dir() else str(export)

    return from_dict(Config, filled(stored))
