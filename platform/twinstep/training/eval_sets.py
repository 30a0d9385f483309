"""Describes an opened evaluation set, and the prefixes under which its metrics are logged."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from twinstep.config.evaluation import EvalSet
from twinstep.contracts.data import Data
from twinstep.errors import UsageError


@dataclass(frozen=True)
class OpenSet:
    name: str
    """Is empty for the validation split itself."""
    data: Data
    """Holds the set's examples as `val`."""
    settings: EvalSet = field(default_factory=EvalSet)
    with_val: bool = False
    """Says that the dataset brings it as validation data, as it may several loaders."""

    def prefix(self, averaged: bool = False, variant: str = "") -> str:
        return prefix_of(self.name, self.data.val_is_test, averaged, variant)


def is_test(name: str) -> bool:
    """Says whether the name of a split, a set or a prefix marks test data."""
    return name.lower().startswith("test")


def prefix_of(name: str, on_test: bool, averaged: bool = False, variant: str = "") -> str:
    """Returns a prefix such as `eval_ema_NAME_VARIANT`. A test set has `test` for `eval`."""
    root = "test" if name and on_test else "eval"
    own = "" if name == "test" else name.removeprefix("test_")
    return "_".join(filter(None, (root, "ema" * averaged, own, variant)))


def on_test_data(data: Data, variants: Sequence[str]) -> list[str]:
    """Lists the prefixes that begin with `eval`, although they are measured on the test split."""
    passes = itertools.product((False, True), ("", *variants))
    prefixes = [*(prefix_of("", False, *each) for each in passes), "eval_quick"]
    return prefixes if data.val_is_test else []


def refuse_clashes(sets: Iterable[tuple[str, bool]], variants: Sequence[str]) -> None:
    """Takes each set's name, and whether it is a test set. No two passes may share a prefix."""
    taken: dict[str, str] = {}
    for (name, on_test), variant in itertools.product([("", False), *sets], ["", *variants]):
        parts = variant and f"the variant {variant}", name and f"the evaluation set {name}"
        what, prefix = " of ".join(filter(None, parts)), prefix_of(name, on_test, False, variant)
        if taken.setdefault(prefix, what) != what:
            raise UsageError(
                f"Both {taken[prefix]} and {what} would be logged as {prefix}/. Rename the set."
            )
