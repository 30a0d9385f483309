"""Assigns each row to training, validation or test."""

import numpy as np

from twinstep import UsageError, terminal
from twinstep.datasets import split_named
from twinstep_zoo.table.settings import Settings
from twinstep_zoo.table.sheet import Sheet
from twinstep_zoo.table.values import coded

TRAIN, VAL, TEST = range(3)
ROLES = {"train": TRAIN, "val": VAL, "test": TEST}


def roles_in(sheet: Sheet, column: str) -> np.ndarray:
    names, codes = coded(sheet.columns[column])
    roles = []
    for code, name in enumerate(names):
        if not (split := split_named(name)):
            raise UsageError(
                f"{sheet.where(int(np.argmax(codes == code)))}: {name[:40]!r} in "
                f"dataset.split_column={column} is no split. Use one of: {', '.join(ROLES)}."
            )
        roles.append(ROLES[split])
    return np.asarray(np.array(roles)[codes])


def assigned(
    settings: Settings, given: np.ndarray | None, strata: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Returns each row's split. `given` holds those that the data names, if it does."""
    roles = np.full(len(strata), TRAIN) if given is None else given.copy()
    shares = {"val_fraction": settings.val_fraction, "test_fraction": settings.test_fraction}
    if given is not None:
        idle = ["test_fraction", *["val_fraction", "split_seed"] * bool((given == VAL).any())]
        for key in filter(settings.changed, idle):
            raise UsageError(f"dataset.{key} has no effect, as the data names splits. Remove it.")
        shares |= dict.fromkeys(shares.keys() & idle, 0.0)
        _warn_of_shared_groups(settings, given, groups)
    if not len(rows := np.flatnonzero(roles == TRAIN)):
        raise UsageError("No row is for training. Name some rows, or a file, `train`.")
    # Unlike its newer generators, NumPy promises that this one's numbers will never change.
    rng = np.random.RandomState(settings.split_seed)
    if groups is None:
        units, order = np.arange(len(rows)), _stratified_order(strata[rows], rng)
    else:
        units = np.unique(groups[rows], return_inverse=True)[1]
        order = rng.permutation(units.max() + 1)
    sizes = np.bincount(units)[order]
    val, test = (
        _leading(sizes, shares["val_fraction"]),
        _leading(sizes[::-1], shares["test_fraction"]),
    )
    if val + test >= len(order):
        what = "row(s)" if groups is None else f"value(s) of dataset.group={settings.group}"
        raise UsageError(
            f"Holding out {val + test} of {len(order)} {what} leaves none to train on. Add data, "
            "or lower dataset.val_fraction or dataset.test_fraction."
        )
    roles[rows[np.isin(units, order[:val])]] = VAL
    roles[rows[np.isin(units, order[len(order) - test :])]] = TEST
    return roles


def _stratified_order(strata: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Shuffles rows so that each class is evenly spread, and a class of one is in the middle."""
    shuffled = rng.permutation(len(strata))
    strata, counts = strata[shuffled], np.bincount(strata)
    ranks = np.argsort(np.argsort(strata, kind="stable")) - (np.cumsum(counts) - counts)[strata]
    return shuffled[np.argsort((ranks + 0.5) / counts[strata], kind="stable")]


def _leading(sizes: np.ndarray, share: float) -> int:
    """Counts the first units that hold about `share` of the rows. It is 0 only for no share."""
    middles = np.cumsum(sizes) - sizes / 2
    return max(int(share > 0), int((middles < share * sizes.sum()).sum()))


def _warn_of_shared_groups(
    settings: Settings, roles: np.ndarray, groups: np.ndarray | None
) -> None:
    if groups is None:
        return
    if len(shared := np.intersect1d(groups[roles == TRAIN], groups[roles != TRAIN])):
        terminal.warn(
            f"The data's own splits put {len(shared):,} value(s) of dataset.group={settings.group} "
            "both in training and among the held-out rows, whose metrics may so be too good."
        )
