"""Keeps the examples of one picture in one split, and warns where a given split does not."""

from dataclasses import replace

import numpy as np

from twinstep import terminal
from twinstep.data.images.source import Split
from twinstep.data.images.splits import hold_out
from twinstep.data.images.survey import picture_ids
from twinstep.data.in_memory import fingerprint
from twinstep.data.released import in_format_1

MOST_COMPARED = 1_000_000
"""Limits the examples whose bytes are read to find repeated pictures before they are split."""
MOST_CHECKED = 100_000
"""Limits the examples of given splits that are compared, which yields no more than a warning."""


def hold_out_pictures(
    whole: Split, fraction: float, seed: int, cache: str | None
) -> tuple[Split, Split | None]:
    """Holds out `fraction` of each class's pictures, each with all of its examples."""
    train, val = hold_out(whole, fraction, seed)
    if not val:
        return train, val
    if len(whole.store) > MOST_COMPARED and not hasattr(whole.store, "identity"):
        terminal.warn(
            f"{len(whole.store):,} examples are more than the {MOST_COMPARED:,} that are searched "
            "for repeated pictures. If a picture has several, give a held-out split of your own."
        )
        return train, val
    if in_format_1():
        if shared := _shared(train, val, cache):
            terminal.warn(
                f"This run keeps the split that it began with, in which {shared}. Its held-out "
                "metrics are too good. For a split by picture, start anew with run.fresh=true."
            )
        return train, val
    ids = picture_ids(whole, cache)
    if len(np.unique(ids)) == len(ids):
        return train, val
    train, val = hold_out(whole, fraction, seed, ids)
    if not val:
        terminal.warn(
            f"Nothing is held out, as no class of {len(ids):,} examples has two pictures."
        )
        return train, val
    assert val.rows is not None
    return train, replace(val, digest=val.digest + fingerprint(val.rows))


def warn_of_shared_pictures(train: Split, held_out: Split, cache: str | None) -> None:
    small = len(train.store) + len(held_out.store) <= MOST_CHECKED
    if small and (shared := _shared(train, held_out, cache)):
        terminal.warn(f"In the data's own splits, {shared}. Metrics on them are too good.")


def _shared(train: Split, held_out: Split, cache: str | None) -> str | None:
    ids = picture_ids(held_out, cache)
    if not (seen := np.isin(ids, picture_ids(train, cache))).any():
        return None
    row = seen.argmax() if held_out.rows is None else held_out.rows[seen.argmax()]
    return (
        f"{len(np.unique(ids[seen])):,} of {len(np.unique(ids)):,} held-out pictures are also "
        f"trained on, such as {held_out.store.name(int(row))}"
    )
