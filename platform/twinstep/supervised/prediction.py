"""Implements `twinstep predict` for a network with a loss, and writes its results."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.contracts.capabilities import Predictor
from twinstep.contracts.data import Batch
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.model.examples import example_batch
from twinstep.results.spreadsheets import spreadsheet_text
from twinstep.supervised.inputs import Named
from twinstep.supervised.settings import Settings


def predict(settings: Settings, predictor: Predictor, batches: Named, output: Path) -> None:
    if (suffix := output.suffix.lower()) not in (".csv", ".npy", ".npz"):
        raise UsageError(
            f"-o {output.name} should end in .csv for a table, .npy for the network's outputs, or "
            ".npz for both as arrays."
        )
    names: list[str] = []
    parts: list[np.ndarray] = []
    for rows, columns in batches:
        batch = example_batch(predictor.facts, len(rows)) | columns
        ((task, scores),) = predictor.call("predict", batch).items()
        names += rows
        parts.append(scores)
        if scores.shape[1:] != parts[0].shape[1:]:
            raise UsageError(f"{rows[0]} gives outputs of another shape. Predict it on its own.")
    scores = np.concatenate(parts)
    results = _interpreted(task, scores, settings.takes_probabilities)
    if suffix == ".csv":
        table = _table(names, scores, results, predictor.facts.get("class_names") or [])
    if predictor.writes and suffix == ".csv":
        files.write_text(output, table)
    elif predictor.writes:
        with output.open("wb") as file:
            if suffix == ".npy":
                np.save(file, scores)
            else:
                known = predictor.facts.get("class_names") if results else None
                results |= {"class_names": np.array(known)} if known else {}
                np.savez(file, inputs=np.array(names), outputs=scores, **results)
    terminal.say(f"Wrote the results for {len(names)} example(s) to {terminal.pasteable(output)}")


def _interpreted(task: str, scores: np.ndarray, are_probabilities: bool) -> Batch:
    if task == "classes":
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        chances = powers / powers.sum(-1, keepdims=True)
        return {"classes": scores.argmax(-1), "probabilities": chances}
    if task == "binary":
        chances = scores if are_probabilities else np.exp(-np.logaddexp(0, -scores))
        return {"classes": (chances > 0.5).astype(int), "probabilities": chances}
    return {}


def _table(inputs: list[str], scores: np.ndarray, results: Batch, classes: Sequence[Any]) -> str:
    """Returns a row for each input: its class and that one's probability, or else its values."""
    values = results.get("probabilities", scores)
    if sum(size > 1 for size in values.shape[1:]) > 1:
        raise UsageError(
            f"Each example has outputs of shape {values.shape[1:]}, which do not fit in a row of "
            "a table. Ask for .npy or .npz."
        )
    values = values.reshape(len(inputs), -1)
    if results and results["classes"].size == len(inputs):
        values = values if values.shape[1] > 1 else np.hstack([1 - values, values])
        names = [*classes, *range(len(classes), values.shape[1])]
        header = ["class", "probability"]
        rows = [[spreadsheet_text(str(names[row.argmax()])), f"{row.max():.6f}"] for row in values]
    else:
        word, count = "probability" if results else "prediction", values.shape[1]
        names = list(classes if results and len(classes) == count else range(count))
        header = [f"{word}_{name}" for name in names] if count > 1 else [word]
        rows = [[str(value) for value in row] for row in values]
    table = csv.writer(text := io.StringIO())
    table.writerow(["input", *header])
    table.writerows([spreadsheet_text(name), *row] for name, row in zip(inputs, rows, strict=True))
    return text.getvalue()
