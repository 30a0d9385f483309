"""Keeps what the user must be told about a dataset's files, also when they come from the cache."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.datasets import Skipped
from twinstep.files import encoding_of

_UTF8 = "utf-8-sig"


@dataclass
class Remarks:
    """Lists what was found in a few files, as JSON. A worker process can hand it back."""

    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Holds a kind, as `Skipped.add` takes it, and a name for each thing that was left out."""
    encodings: list[tuple[str, str]] = field(default_factory=list)
    """Holds the detected encoding and the name of each file that is not UTF-8."""

    def encoding(self, path: Path, given: str | None) -> str:
        """Returns the encoding that the user has given, or else the file's detected one."""
        if given:
            return given
        with path.open("rb") as file:
            if (found := encoding_of(file)) != _UTF8:
                self.encodings.append((found, path.name))
        return found

    def report(self, where: object) -> None:
        account = Account()
        account.add(vars(self))
        account.report(where, "save them as UTF-8")


class Account:
    """Adds up the remarks on any number of files, in bounded memory."""

    def __init__(self, notes: dict[str, Any] | None = None) -> None:
        self.skipped = Skipped(notes and notes["skipped"])
        self._encodings = Skipped(notes and notes["encodings"])

    @property
    def notes(self) -> dict[str, Any]:
        return {"skipped": self.skipped.notes, "encodings": self._encodings.notes}

    def add(self, remarks: dict[str, Any], prefix: str = "") -> None:
        """Takes the fields of `Remarks`. `prefix` is the folder of the files that they name."""
        for what, name in remarks["skipped"]:
            self.skipped.add(what, prefix + name)
        for encoding, name in remarks["encodings"]:
            self._encodings.add(encoding, prefix + name)

    def report(self, where: object, way_out: str = "set dataset.encoding") -> None:
        self.skipped.report(where)
        for encoding, (count, names) in self._encodings.notes.items():
            terminal.warn(
                f"In {where}, {count:,} file(s) are not UTF-8, and are read as {encoding}: "
                f"{', '.join(names)}{', …' * (count > len(names))}. If that is wrong, {way_out}."
            )
