"""Selects tensors by their canonical names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from twinstep.errors import UsageError, suggest


def name_matches(name: str, pattern: str) -> bool:
    """Says whether a shell-style pattern matches a canonical name, or a module that contains it.

    So `encoder` and `*.bias` both match `encoder.stem.bias`.
    """
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(names: Collection[str], patterns: Iterable[str], key: str) -> frozenset[str]:
    """Returns the names that match any pattern.

    A pattern that matches none is an error in `key`.
    """
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := {name for name in names if name_matches(name, pattern)}):
            hint = suggest(pattern.rstrip(".*"), _prefixes(names))
            raise UsageError(f"{key}: {pattern!r} matches no tensor of the model. {hint}")
        chosen |= found
    return frozenset(chosen)


def _prefixes(names: Iterable[str]) -> list[str]:
    split = [name.split(".") for name in names]
    prefixes = {".".join(parts[:n]) for parts in split for n in range(1, len(parts) + 1)}
    return sorted(prefixes, key=lambda prefix: (prefix.count("."), prefix))
