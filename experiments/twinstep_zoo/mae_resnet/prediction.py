"""Implements `predict` for MAE-ResNet, which writes classes as a table or features as arrays."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twinstep import Batch, Predictor, UsageError, files, terminal
from twinstep.files import spreadsheet_text
from twinstep.weights import Lazy, write_safetensors

_AT_ONCE = 256
MOST_FEATURE_BYTES = 8 * 2**30


def predict(predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
    from twinstep.images import find_images

    writers = {".csv": _classes, ".npz": _pooled_features, ".safetensors": _feature_maps}
    if output.suffix.lower() not in writers:
        raise UsageError(
            f"-o {output.name} should end in .csv for classes, .npz for one feature vector per "
            "image, or .safetensors for every feature map."
        )
    if predictor.ensemble_size > 1 and output.suffix.lower() != ".csv":
        raise UsageError(
            "The features of separate runs cannot be averaged, as their channels mean different "
            "things. Name one run, or ask for classes with a .csv file."
        )
    paths = find_images(inputs)
    writers[output.suffix.lower()](predictor, paths, output)
    terminal.say(f"Wrote the results for {len(paths)} image(s) to {terminal.pasteable(output)}")


def _outputs(predictor: Predictor, method: str, paths: Sequence[Path]) -> Iterator[Batch]:
    from twinstep.images import read_for_prediction

    for first in range(0, len(paths), _AT_ONCE):
        images = read_for_prediction(paths[first : first + _AT_ONCE], predictor.facts)
        yield predictor.call(method, {"image": images})


def _classes(predictor: Predictor, paths: Sequence[Path], output: Path) -> None:
    names = predictor.facts.get("class_names") or range(predictor.facts["num_classes"])
    labels, chances = [], []
    for batch in _outputs(predictor, "probabilities", paths):
        labels += batch["probabilities"].argmax(1).tolist()
        chances += batch["probabilities"].max(1).tolist()
    table = csv.writer(text := io.StringIO())
    table.writerow(["path", "class", "probability"])
    for path, label, chance in zip(paths, labels, chances, strict=True):
        table.writerow(
            [spreadsheet_text(str(path)), spreadsheet_text(str(names[label])), f"{chance:.6f}"]
        )
    if predictor.writes:
        files.write_text(output, text.getvalue())


def _pooled_features(predictor: Predictor, paths: Sequence[Path], output: Path) -> None:
    features = np.concatenate([each["features"] for each in _outputs(predictor, "classify", paths)])
    if predictor.writes:
        with output.open("wb") as file:
            np.savez(file, paths=np.array([str(path) for path in paths]), features=features)


def _feature_maps(predictor: Predictor, paths: Sequence[Path], output: Path) -> None:
    batches: list[Batch] = []
    for batch in _outputs(predictor, "extract", paths):
        size = len(paths) * sum(each[0].nbytes for each in batch.values())
        if size > MOST_FEATURE_BYTES:
            raise UsageError(
                f"The feature maps of {len(paths)} images would take {size / 2**30:.0f} GiB, and "
                f"the limit is {MOST_FEATURE_BYTES // 2**30}. Give fewer images, or ask for .npz."
            )
        batches.append(batch)
    if predictor.writes:
        joined = {key: np.concatenate([each.pop(key) for each in batches]) for key in [*batches[0]]}
        write_safetensors(output, {key: Lazy.of(each) for key, each in joined.items()})
