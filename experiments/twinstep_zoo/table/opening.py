"""Opens a table: reads its files, splits its rows and learns their encoding."""

import functools
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from twinstep import Data, UsageError, terminal
from twinstep.datasets import fingerprint, report_splits, splits_among
from twinstep.errors import listing
from twinstep.settings import to_dict
from twinstep_zoo.table import splits
from twinstep_zoo.table.description import describe_columns, describe_target
from twinstep_zoo.table.features import Column, Features, encoded, fitted
from twinstep_zoo.table.kinds import LEFT_OUT, Kind, kinds_of, named_columns
from twinstep_zoo.table.numbers import Numbers
from twinstep_zoo.table.reading import BUILT_IN_TARGET, built_in_sheet, find_tables, read_sheet
from twinstep_zoo.table.settings import Settings
from twinstep_zoo.table.sheet import Sheet, check_size, joined
from twinstep_zoo.table.source import Rows
from twinstep_zoo.table.target import class_facts, labels_of, regression_facts, task_of
from twinstep_zoo.table.values import Missing, blanked, coded, present

MOST_FEATURES = 200_000
_KEYS_OF_READING = ("missing", "usual_missing", "decimal", "encoding")


def open_table(settings: Settings) -> Data:
    """Opens a table, unless this process has just done so, as it does to check a run's length."""
    paths = find_tables(Path(settings.root)) if settings.root else []
    return _opened(settings, *((p, p.stat().st_size, p.stat().st_ctime_ns) for p in paths))


@functools.lru_cache(1)
def _opened(settings: Settings, *versions_of_files: object) -> Data:
    whole, file_roles = _read(settings)
    named = named_columns(whole, settings, _target(settings, whole))
    names = {key: name for name, key in named.items()}
    missing = Missing(settings.missing, settings.usual_missing)
    numbers = _usable(Numbers(whole, missing, settings.decimal), names, settings)
    sheet, target, inferred = numbers.sheet, names["target"], settings.task == "auto"
    task = task_of(numbers, target) if inferred else settings.task
    facts: dict[str, Any] = {"target": target, "task": task}

    strata = np.zeros(len(sheet), int)
    if task == "classes":
        facts |= class_facts(numbers, target, inferred)
        strata = labels_of(numbers, target, facts)
    given = None if file_roles is None else file_roles[sheet.places[:, 0]]
    if "split_column" in names:
        given = splits.roles_in(sheet, names["split_column"])
    groups = coded(sheet.columns[names["group"]])[1] if "group" in names else None
    roles = splits.assigned(settings, given, strata, groups)
    train, val, test = (np.flatnonzero(roles == role) for role in range(3))
    if task == "regression":
        facts |= regression_facts(numbers, target, train)

    kinds, columns = _fitted_columns(numbers, kinds_of(numbers, named), train, settings)
    features, labels = encoded(numbers, columns), labels_of(numbers, target, facts)
    if features.width > MOST_FEATURES:
        raise UsageError(
            f"The columns make {features.width:,} features, and the limit is {MOST_FEATURES:,}. "
            "Lower dataset.max_categories or dataset.max_words, or add to dataset.ignore."
        )
    facts |= {
        "num_features": features.width,
        "text_columns": [column["name"] for column in columns if column["kind"] == "text"],
        "columns": columns,
        "reading": {key: to_dict(settings)[key] for key in _KEYS_OF_READING},
    }
    terminal.say(
        f"{sheet.name}: {len(sheet):,} rows, of which {len(train):,} are for training, "
        f"{len(val):,} for validation and {len(test):,} for test."
    )
    describe_columns(numbers, kinds, facts)
    describe_target(facts, labels[train], inferred)

    def source(rows: np.ndarray) -> Rows:
        return Rows(numbers, features, target, rows, labels[rows])

    further = {"test": test, "all": np.arange(len(sheet))}
    return Data(
        train=source(train),
        val=source(val) if len(val) else None,
        fingerprint=_fingerprint(features, labels, roles),
        facts=facts,
        further={n: functools.partial(source, rows) for n, rows in further.items() if len(rows)},
    )


def _target(settings: Settings, sheet: Sheet) -> str:
    if settings.target is None and settings.root is not None:
        raise UsageError(
            f"Add dataset.target=… to name the column to predict: {listing(sheet.columns, 24)}."
        )
    return BUILT_IN_TARGET if settings.target is None else settings.target


def _read(settings: Settings) -> tuple[Sheet, np.ndarray | None]:
    """Returns all rows and, if the files are named after splits, each file's split."""
    if settings.root is None:
        return built_in_sheet(), None
    root = Path(settings.root)
    names = [str(path.relative_to(root)) for path in find_tables(root)]
    by_name = root.is_dir() and not settings.split_column
    named = splits_among(names) if by_name else dict.fromkeys(names, "train")
    report_splits(named)
    roles = {root / name: splits.ROLES[split] for name, split in named.items() if split}
    wanted = [name for name in (settings.target, settings.group, settings.split_column) if name]
    sheets, kept = [], []
    for path, role in roles.items():
        sheet = read_sheet(path, wanted, settings.encoding)
        target = _target(settings, sheet)
        if role == splits.TEST and sheet.find(target) is None:
            terminal.warn(f"{path} is left out, as it has no column {target}. Give it to predict.")
            continue
        sheet.require(target, "target")
        sheets.append(sheet)
        kept.append(role)
        check_size(root, rows=sum(map(len, sheets)), columns=len(sheet.columns))
    if not sheets:
        raise UsageError(f"dataset.root={root} holds no table to train on. Add a train.csv.")
    return joined(str(root), sheets), np.array(kept) if any(kept) else None


def _usable(numbers: Numbers, names: dict[str, str], settings: Settings) -> Numbers:
    """Skips the rows that lack a target, a group or a split, and says how many they are."""
    sheet = numbers.sheet
    usable = np.ones(len(sheet), bool)
    for key in (key for key in ("target", "group", "split_column") if key in names):
        numeric = key == "target" and settings.task != "classes" and numbers.is_numeric(names[key])
        lacking = usable & ~present(blanked(sheet.columns[names[key]], numbers.missing, numeric))
        if lacking.any() and lacking.all():
            raise UsageError(
                f"dataset.{key}={names[key]} is empty in all {len(sheet):,} rows of {sheet.name}. "
                "Name another column."
            )
        if lacking.any():
            terminal.warn(
                f"Skipped {lacking.sum():,} of {len(sheet):,} rows, which have no value for "
                f"dataset.{key}={names[key]}. The first is {sheet.where(int(lacking.argmax()))}."
            )
        usable &= ~lacking
    if not usable.any():
        raise UsageError(
            f"{sheet.name} has no rows to learn from. Fill in the rows under its header."
        )
    return numbers if usable.all() else replace(numbers, sheet=sheet.take(np.flatnonzero(usable)))


def _fitted_columns(
    numbers: Numbers, kinds: dict[str, Kind], train: np.ndarray, settings: Settings
) -> tuple[dict[str, Kind], list[Column]]:
    """Returns what is learnt of the inputs, and their kinds with constant columns left out."""
    columns, kinds = [], dict(kinds)
    for name, kind in kinds.items():
        if kind.name == LEFT_OUT:
            continue
        if column := fitted(numbers, name, kind.name, train, settings):
            columns.append(column)
        else:
            kinds[name] = Kind(LEFT_OUT, "the same in all training rows")
    if not columns:
        reasons = listing(f"{name} ({kind.reason})" for name, kind in kinds.items())
        raise UsageError(
            f"{numbers.sheet.name} has no column to learn from. Left out: {reasons or 'none'}. Add "
            "a column, or list one in dataset.numbers, dataset.categories or dataset.texts."
        )
    return kinds, columns


def _fingerprint(features: Features, labels: np.ndarray, roles: np.ndarray) -> str:
    """Covers what a model sees, so that saving the table in another way does not change it."""
    texts = [np.frombuffer(_content(cells), np.uint8) for cells, _ in features.texts]
    return fingerprint(features.numbers, features.categories, labels, roles, *texts)


def _content(cells: pa.Array) -> bytes:
    return " ".join(unicodedata.normalize("NFC", "\0".join(cells.to_pylist())).split()).encode()
