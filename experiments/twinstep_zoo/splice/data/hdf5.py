"""Defines `dataset=genome_hdf5`, which reads windows that SpliceAI's own scripts have cut."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Batch, Data, Draws, UsageError, terminal
from twinstep.datasets import fingerprint, split_named
from twinstep.errors import import_extra, listing
from twinstep.settings import DataPath, SettingError
from twinstep_zoo.splice.data.splits import ThreeWay

_SEARCHED_WINDOWS = 64


def open_hdf5(path: Path) -> Any:
    h5py = import_extra("h5py", "genome")
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UsageError(f"{path} is not a readable HDF5 file: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Hdf5Windows(ThreeWay):
    file: DataPath
    """Names the file of training and validation chunks, usually `dataset_train_all.h5`."""
    test_file: DataPath | None = None
    """Names the file of test chunks, usually `dataset_test_0.h5`."""

    def __post_init__(self) -> None:
        if self.evaluate == "test" and not self.test_file:
            raise SettingError("evaluate=test needs dataset.test_file=…")

    def check(self) -> None:
        for key, path in (("file", self.file), ("test_file", self.test_file)):
            if path and not Path(path).is_file():
                raise UsageError(f"dataset.{key}={path} is not a file.")

    def _warn_of_leaks(self) -> None:
        if self.test_file and Path(self.test_file).samefile(self.file):
            terminal.warn("dataset.test_file is dataset.file, so the test data is trained on.")
        if (split := split_named(Path(self.file).name)) in ("val", "test"):
            terminal.warn(f"dataset.file={self.file} is named as {split} data, and is trained on.")

    def open(self) -> Data:
        self.check()
        self._warn_of_leaks()
        path = Path(self.file)
        sizes, facts = _layout(path)
        train, validation = self.by_chance(list(sizes.items()))
        if not train:
            raise UsageError(
                f"{path} has {len(sizes)} chunk(s), which leaves none for training. Chunks are "
                "never cut, because that could split a gene. Lower dataset.validation_fraction, "
                "if need be to 0."
            )
        splits = {"train": Chunks(path, train), "validation": Chunks(path, validation)}
        if self.test_file:
            sizes, test_facts = _layout(Path(self.test_file))
            if test_facts != facts:
                raise UsageError(f"{self.test_file} has {test_facts}, but {path} has {facts}.")
            splits["test"] = Chunks(Path(self.test_file), list(sizes.items()))
        for name, each in splits.items():
            terminal.say(f"{name}: {each}")
        # The file has gigabytes, so only the chunks' sizes and first windows are fingerprinted.
        firsts = splits["train"].firsts
        content = fingerprint(firsts, *splits["train"].read(firsts[:-1]).values())
        return Data(
            splits["train"],
            splits[self.evaluate] or None,
            content,
            facts,
            further={"test": lambda: splits["test"]} if self.test_file else {},
            val_is_test=self.evaluate == "test",
        )


class Chunks:
    """Reads windows from some of an HDF5 file's chunks.

    The file is opened for each batch, so no handle is ever shared with a loader worker.
    """

    def __init__(self, path: Path, sizes: Sequence[tuple[int, int]]) -> None:
        self._path, self._numbers = path, [number for number, _ in sizes]
        self.firsts = np.cumsum([0, *(size for _, size in sizes)])

    def __str__(self) -> str:
        chunks = listing((f"X{number}" for number in self._numbers), 4)
        return f"{len(self):,} windows" + f", in {chunks} of {self._path.name}" * bool(chunks)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def read(self, indices: np.ndarray, draws: Draws | None = None) -> Batch:
        owners = np.searchsorted(self.firsts, indices, side="right") - 1
        rows = indices - self.firsts[owners]
        places = [(self._numbers[owner], row) for owner, row in zip(owners, rows, strict=True)]
        with open_hdf5(self._path) as file:
            return {
                "sequence": np.array([file[f"X{j}"][row] for j, row in places], np.int8),
                "labels": np.array([file[f"Y{j}"][0, row] for j, row in places], np.int8),
            }

    def showcase(self) -> tuple[str, Batch]:
        """Returns a title and one window with many sites, since the file has no gene boundaries."""
        windows = self.read(np.arange(min(len(self), _SEARCHED_WINDOWS)))
        best = windows["labels"][..., 1:].sum((1, 2)).argmax()
        return f"held-out window {best}", {name: each[[best]] for name, each in windows.items()}


def _layout(path: Path) -> tuple[dict[int, int], dict[str, int]]:
    """Returns the number of windows in each non-empty chunk, and the dataset's facts."""
    sizes, lengths = {}, set()
    with open_hdf5(path) as file:
        for j in sorted({int(name[1:]) for name in file if re.fullmatch(r"[XY]\d+", name)}):
            x, y = (list(getattr(file.get(f"{kind}{j}"), "shape", [])) for kind in "XY")
            if x[:1] == [0]:
                continue
            fits = len(x) == 3 and len(y) == 4 and (x[2], *y[:2], y[3]) == (4, 1, x[0], 3)
            if not fits or x[1] < y[2] or (x[1] - y[2]) % 2:
                raise UsageError(
                    f"{path}: X{j} and Y{j} have shapes {x} and {y}, but should be (windows, "
                    "length + context, 4) and (1, windows, length, 3), with an even context."
                )
            sizes[j] = x[0]
            lengths.add((y[2], x[1] - y[2]))
        if not sizes:
            raise UsageError(
                f"{path} has no windows in X0, Y0, X1…; it holds {listing(file) or 'nothing'}. "
                "dataset=genome reads a FASTA and its annotation directly."
            )
        if unused := sorted(set(file) - {f"{kind}{j}" for j in sizes for kind in "XY"}):
            terminal.warn(
                f"Left out {len(unused):,} arrays of {path} that are empty, or are not named as "
                f"X0 and Y0 are: {listing(unused, 4)}."
            )
    if len(lengths) > 1:
        raise UsageError(f"{path}: chunks differ in length and context: {listing(lengths)}.")
    return sizes, dict(zip(("window", "max_context"), lengths.pop(), strict=True))
