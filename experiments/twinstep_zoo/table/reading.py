"""Finds a table's files, and reads each by its format."""

import csv
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from twinstep import UsageError
from twinstep.files import walk
from twinstep_zoo.table.delimited import read_delimited
from twinstep_zoo.table.sheet import TEXT, Sheet, check_size, column_names, plain_sheet
from twinstep_zoo.table.values import trimmed

BUILT_IN_TARGET = "diagnosis"
_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_OTHER_FORMATS = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b'{"': "is JSON. Save it as CSV, TSV or Parquet",
    b"[{": "is JSON. Save it as CSV, TSV or Parquet",
}


def find_tables(root: Path) -> list[Path]:
    """Returns `root` if it is a file, or else the tables below it."""
    if not root.is_dir():
        return [root]
    paths = [root / prefix / name for prefix, each in walk(root) for name in each.files]
    if not (tables := [path for path in paths if path.suffix.lower() in _SUFFIXES]):
        raise UsageError(f"{root} holds no .csv, .tsv or .parquet file. Save the table as one.")
    check_size(root, size=sum(path.stat().st_size for path in tables))
    return tables


def read_sheet(path: Path, wanted: Sequence[str], encoding: str | None) -> Sheet:
    """Reads one file. The `wanted` names tell its header from any title above it."""
    try:
        check_size(path, size=path.stat().st_size)
        with path.open("rb") as file:
            start = file.read(4)
        for mark, problem in _OTHER_FORMATS.items():
            if start.startswith(mark):
                raise UsageError(f"{path} {problem}.")
        if start == b"PAR1" or path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path)
        return read_delimited(path, wanted, encoding)
    except (pa.ArrowException, csv.Error) as error:
        raise UsageError(f"{path} is not a whole table ({error}). Save it again.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None


def _read_parquet(path: Path) -> Sheet:
    with pyarrow.parquet.ParquetFile(path) as file:
        fields, about = file.schema_arrow, file.metadata
        size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
        check_size(path, size, about.num_rows, len(fields))
        table = file.read()
    columns, unreadable = {}, []
    for name, values in zip(column_names(path, fields.names), table.columns, strict=True):
        try:
            columns[name] = trimmed(values.cast(TEXT).combine_chunks().fill_null(""))
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            unreadable.append(name)
    return plain_sheet(str(path), columns, unreadable)


def built_in_sheet() -> Sheet:
    """Returns the Wisconsin breast cancer table of Wolberg, Street and Mangasarian (UCI)."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    columns = dict(zip(data.feature_names.tolist(), data.data.T, strict=True))
    columns[BUILT_IN_TARGET] = data.target_names[data.target].tolist()
    cells = {name: pa.array(values).cast(TEXT) for name, values in columns.items()}
    return plain_sheet("The built-in table", cells)
