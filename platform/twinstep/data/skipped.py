"""Counts what a reader leaves out, by reason, in a form that an index can keep."""

from collections.abc import Mapping
from typing import Any

from twinstep import terminal

_EXAMPLES = 4


class Skipped:
    """Counts skipped things, and keeps the first few names of each kind."""

    def __init__(self, notes: Mapping[str, Any] | None = None) -> None:
        self.notes: dict[str, Any] = dict(notes or {})
        """Holds the counts and names as JSON, from which `Skipped(notes)` restores them."""

    def add(self, what: str, name: object) -> None:
        """Counts one thing. `what` follows the count, as in "file(s) that are not pictures"."""
        count, names = self.notes.get(what, (0, []))
        self.notes[what] = count + 1, [*names, str(name)][:_EXAMPLES]

    def merge(self, notes: Mapping[str, Any]) -> None:
        """Adds the counts and names in the `notes` of another."""
        for what, (more, others) in notes.items():
            count, names = self.notes.get(what, (0, []))
            self.notes[what] = count + more, [*names, *others][:_EXAMPLES]

    def report(self, where: object) -> None:
        """Warns of each kind, with its count."""
        for what, (count, names) in self.notes.items():
            shown = terminal.printable(", ".join(names))
            more = f" and {count - len(names):,} more" if count > len(names) else ""
            terminal.warn(f"In {where}, skipped {count:,} {what}: {shown}{more}.")
