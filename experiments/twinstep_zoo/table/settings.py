"""Defines the `dataset.*` keys of a table."""

from dataclasses import dataclass
from typing import Annotated, Literal

from twinstep.datasets import check_encoding
from twinstep.settings import DataPath, Fraction, SettingError, Within

COLUMN_LISTS = ("numbers", "categories", "texts", "ignore")


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: DataPath | None = None
    """Names a CSV, TSV or Parquet file, or a folder of them.

    Null takes the Wisconsin breast cancer table, which scikit-learn ships.
    """
    target: str | None = None
    """Names the column to predict. The built-in table has `diagnosis`."""
    task: Literal["auto", "classes", "regression"] = "auto"
    """Says what the target holds. `auto` takes words, or up to 20 whole numbers, for classes."""
    numbers: tuple[str, ...] = ()
    """Lists columns to read as numbers, whatever they look like."""
    categories: tuple[str, ...] = ()
    """Lists columns to read as categories, such as postal codes."""
    texts: tuple[str, ...] = ()
    """Lists columns to read as free text."""
    ignore: tuple[str, ...] = ()
    """Lists columns that the model must not see."""
    missing: tuple[str, ...] = ()
    """Lists further spellings of a missing value, such as `-999`."""
    usual_missing: bool = True
    """Takes `NA`, `null`, `?` and such for missing values, as it always does an empty cell."""
    decimal: Literal["point", "comma"] | None = None
    """Sets the decimal mark. By default the numbers show it."""
    encoding: str | None = None
    """Names the text encoding, such as `cp1252`. By default it is detected."""
    max_categories: Annotated[int, Within(1, 10_000)] = 100
    """Keeps this many of a column's commonest categories. The rest count as unseen."""
    max_words: Annotated[int, Within(1, 50_000)] = 2000
    """Keeps this many of a text column's commonest words."""
    group: str | None = None
    """Names a column, such as a patient's id, whose equal values stay in one split."""
    split_column: str | None = None
    """Names a column that says `train`, `val` or `test` for each row."""
    val_fraction: Fraction = 0.15
    """Holds out this share of the rows for validation, unless the data names some."""
    test_fraction: Fraction = 0.15
    """Holds out this share of the rows for `eval --split test`, unless the data names splits."""
    split_seed: Annotated[int, Within(0, 2**32 - 1)] = 0
    """Seeds the split, which does not depend on `seed`."""

    def __post_init__(self) -> None:
        if self.val_fraction + (0 if self.split_column else self.test_fraction) >= 1:
            raise SettingError(
                f"val_fraction={self.val_fraction} and dataset.test_fraction={self.test_fraction} "
                "leave no rows to train on. Lower them."
            )
        for key in ("encoding", "decimal"):
            if self.root is None and getattr(self, key):
                raise SettingError(f"{key} has no effect on the built-in table. Add dataset.root=…")
        check_encoding(self.encoding)

    def changed(self, key: str) -> bool:
        """Says whether a key differs from its default."""
        return bool(getattr(self, key) != getattr(Settings, key))
