"""Reads a table to predict on, and writes predictions as a table. Only reading needs pyarrow."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinstep import Facts, Predictor, UsageError, files, terminal
from twinstep.errors import import_extra, listing

if TYPE_CHECKING:
    from twinstep_zoo.table.features import Features
    from twinstep_zoo.table.sheet import Sheet

_AT_ONCE = 1024
_MOST_LISTED_CLASSES = 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?")


def predict(predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
    """Writes the rows of the tables `inputs`, each followed by its prediction."""
    check_output(output)
    import_extra("pyarrow", "tables")
    from twinstep_zoo.table.reading import find_tables

    paths = [path for each in inputs for path in find_tables(Path(each))]
    if output.resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"-o {output} is one of the inputs. Name another file.")
    tables = [_encoded(path, predictor.facts) for path in paths]
    outputs = [
        predictor.call("predict", {"features": features[rows]})["outputs"]
        for sheet, features in tables
        for rows in np.split(np.arange(len(sheet)), range(_AT_ONCE, len(sheet), _AT_ONCE))
    ]
    if predictor.writes:
        cells = _all_cells([sheet for sheet, _ in tables])
        write_predictions(output, cells, np.concatenate(outputs), predictor.facts)


def read_features(path: Path | str, facts: Facts) -> np.ndarray:
    """Returns a table's rows as the `features` of the run that `facts` come from."""
    sheet, features = _encoded(Path(path), facts)
    return features[np.arange(len(sheet))]


def read_cells(
    path: Path | str, names: Sequence[str], encoding: str | None = None
) -> dict[str, list[str]]:
    """Returns every column's text. The named ones have those names, and no missing values."""
    sheet = _sheet(Path(path), names, encoding)
    from twinstep_zoo.table.values import Missing, blanked

    asked = dict(zip(sheet.require_all(names), names, strict=True))
    return {
        asked.get(own, own): (blanked(cells, Missing()) if own in asked else cells).to_pylist()
        for own, cells in sheet.columns.items()
    }


def check_output(output: Path) -> None:
    """Refuses an `-o` that `write_predictions` cannot write."""
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise UsageError(f"-o {output} should name a file that ends in .csv.")


def write_predictions(
    output: Path, inputs: Mapping[str, Sequence[str]], outputs: np.ndarray, facts: Facts
) -> None:
    """Writes the `inputs` columns and then the predictions, and says so. One rank should call it.

    `outputs` are logits (n, classes), or standardised values (n, 1) if the facts' `task` is
    `regression`.
    """
    check_output(output)
    columns = dict(inputs)
    for name, cells in _results(np.asarray(outputs, np.float64), facts).items():
        while name in columns:
            name = f"predicted_{name}"
        columns[name] = cells
    table = csv.writer(text := io.StringIO())
    table.writerow(map(_inert, columns))
    table.writerows(map(_inert, row) for row in zip(*columns.values(), strict=True))
    files.write_text(output, text.getvalue())
    terminal.say(f"Wrote {len(outputs):,} prediction(s) to {terminal.pasteable(output)}")


def _results(outputs: np.ndarray, facts: Facts) -> dict[str, list[str]]:
    if facts.get("task") == "regression":
        values = outputs[:, 0] * facts["target_std"] + facts["target_mean"]
        # Digits are counted from the target's spread, which may be tiny beside its mean.
        decimals = max(0, 5 - int(np.log10(facts["target_std"])))
        return {"prediction": [f"{value:.{decimals}f}" for value in values]}
    names = facts.get("class_names") or range(facts["num_classes"])
    powers = np.exp(outputs - outputs.max(1, keepdims=True))
    chances = powers / powers.sum(1, keepdims=True)
    shown = {"probability": chances.max(1)}
    if len(names) <= _MOST_LISTED_CLASSES:
        shown |= {f"probability_{name}": chances[:, number] for number, name in enumerate(names)}
    results = {name: [f"{chance:.6f}" for chance in each] for name, each in shown.items()}
    return {"class": [str(names[number]) for number in chances.argmax(1)], **results}


def _inert(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula. A negative number stays a number."""
    return cell if _NUMBER.fullmatch(cell) else files.spreadsheet_text(cell)


def _sheet(path: Path, names: Sequence[str], encoding: str | None) -> "Sheet":
    import_extra("pyarrow", "tables")
    from twinstep_zoo.table.reading import read_sheet

    sheet = read_sheet(path, names, encoding)
    sheet.require_all(names)
    if not len(sheet):
        raise UsageError(f"{path} has no rows under its header.")
    return sheet


def _encoded(path: Path, facts: Facts) -> tuple["Sheet", "Features"]:
    columns, reading = facts["columns"], facts["reading"]
    encoding = reading["encoding"]
    if encoding and path.is_file():  # It settles a guess, and Unicode needs none.
        with path.open("rb") as file:
            encoding = None if files.encoding_of(file).startswith("utf") else encoding
    sheet = _sheet(path, [column["name"] for column in columns], encoding)
    from twinstep_zoo.table.features import encoded
    from twinstep_zoo.table.numbers import Numbers
    from twinstep_zoo.table.values import Missing

    missing = Missing(reading["missing"], reading["usual_missing"])
    features = encoded(Numbers(sheet, missing, fallback=reading["decimal"]), columns)
    names = [column["name"] for column in columns if column["kind"] == "category"]
    counts = zip(names, (features.categories == features.width).sum(0), strict=True)
    if unseen := [f"{name} in {count:,} row(s)" for name, count in counts if count]:
        terminal.warn(f"{path} has categories that the model does not know: {listing(unseen)}.")
    return sheet, features


def _all_cells(sheets: Sequence["Sheet"]) -> dict[str, list[str]]:
    """Joins the sheets' columns by name. With several sheets, the first column names the file."""
    cells: dict[str, list[str]] = {name: [] for sheet in sheets for name in sheet.columns}
    for sheet in sheets:
        for name, column in cells.items():
            column += (
                sheet.columns[name].to_pylist() if name in sheet.columns else [""] * len(sheet)
            )
    if len(sheets) == 1:
        return cells
    return {"input_file": [sheet.name for sheet in sheets for _ in range(len(sheet))]} | cells
