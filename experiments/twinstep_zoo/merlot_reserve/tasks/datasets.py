"""Implements `dataset=vcr` and `dataset=tvqa`, which read the datasets' own files or records."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from twinstep import Data, Dataset, UsageError, shards
from twinstep.datasets import Arrays, Skipped, check_encoding, check_present, stable_hash
from twinstep.settings import OPERATIONAL, DataPath, Folder
from twinstep_zoo.merlot_reserve.data import tfrecords
from twinstep_zoo.merlot_reserve.tasks.listed import Listed
from twinstep_zoo.merlot_reserve.tasks.questions import Reading, Split
from twinstep_zoo.merlot_reserve.tasks.records import Recorded, TvqaRecords, VcrRecords
from twinstep_zoo.merlot_reserve.tasks.tvqa_files import TvqaFiles
from twinstep_zoo.merlot_reserve.tasks.vcr_files import VcrFiles

Splits = dict[str, Split[Any]]


@dataclass(frozen=True, kw_only=True)
class TaskDataset(Dataset):
    root: DataPath
    """Names the folder that the dataset was unpacked in, or else the original's TFRecords."""
    encoding: str | None = None
    """Names the text files' encoding, such as `cp1252`. By default it is detected for each file."""
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Leaves out and counts the questions whose files or records are missing or damaged."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for prepared questions. The default is `$XDG_CACHE_HOME/twinstep`."""

    task: ClassVar[str]
    archive: ClassVar[str]
    """Names the folder that the questions may have been unpacked into."""
    names: ClassVar[dict[str, str]]
    """Names each split's file of questions."""
    listed: ClassVar[type[Listed[Any]]]
    recorded: ClassVar[type[Recorded[Any]]]

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def check(self) -> None:
        if shards.is_url(self.root) or self.is_here():
            return
        check_present("root", self.root)
        raise UsageError(self.absence(f"dataset.root={self.root}"))

    def open(self) -> Data:
        self.check()
        splits = self.splits()
        further = {"test": functools.partial(_labelled, splits["test"])} if "test" in splits else {}
        return Data(
            splits.get("train", Arrays({"question": np.zeros(0)})),
            splits.get("val"),
            # The model's `prepare_data` adds the questions, so `eval` opens only its own split.
            f"{stable_hash(self.task, *splits):016x}",
            {"task": self.task},
            further=further,
        )

    def is_here(self) -> bool:
        """Says whether the local `root` has this dataset's files of questions, or any records."""
        with contextlib.suppress(UsageError):
            return bool(self._files() or tfrecords.find_files("root", self._records, Skipped()))
        return False

    def splits(self, labelled: bool = True) -> Splits:
        """Finds the splits that are there, without opening them."""
        reading = Reading(labelled, self.cache, self.encoding, self.skip_damaged)
        if files := self._files():
            return {
                name: self.listed(path, Path(self.root), reading) for name, path in files.items()
            }
        records = tfrecords.by_split(tfrecords.find_files("root", self._records))
        return {name: self.recorded(each, reading) for name, each in records.items() if each}

    def _files(self) -> dict[str, Path]:
        for folder in (Path(self.root), Path(self.root, self.archive)):
            paths = {split: folder / name for split, name in self.names.items()}
            if found := {split: path for split, path in paths.items() if path.is_file()}:
                return found
        return {}

    @property
    def _records(self) -> str:
        """Returns where records lie. The original writes each task's in a folder of its name."""
        return str(own) if (own := Path(self.root, self.task)).is_dir() else self.root

    @classmethod
    def asked_in(cls, location: str, wanted: str) -> Split[Any]:
        """Returns the questions in a file, or the split `wanted` of a folder, without labels."""
        if not (path := Path(location).absolute()).exists():
            raise UsageError(f"{location} does not exist.")
        folder = path if path.is_dir() else path.parent
        root, reading = folder.parent if folder.name == cls.archive else folder, Reading(False)
        if path.is_dir():
            if not (dataset := cls(root=str(root))).is_here():
                raise UsageError(cls.absence(location))
            if wanted not in (splits := dataset.splits(labelled=False)):
                raise UsageError(
                    f"{location} lacks the split {wanted}, which the leaderboard needs: "
                    f"{cls.names[wanted]}, or records such as {wanted}000of008.tfrecord."
                )
            return splits[wanted]
        if path.name.endswith(tfrecords.SUFFIXES):
            return cls.recorded({str(path): path.stat().st_size}, reading)
        return cls.listed(path, root, reading)

    @classmethod
    def folder_of(cls, inputs: Sequence[str]) -> str:
        """Returns the data's folder, given that or any of the usual files of questions in it."""
        paths = [Path(each).absolute() for each in inputs]
        if missing := [path for path in paths if not path.exists()]:
            raise UsageError(f"{missing[0]} does not exist.")
        folders = {path.parent if path.name in cls.names.values() else path for path in paths}
        if len(folders) > 1 or not (folder := folders.pop()).is_dir():
            raise UsageError(
                "The leaderboard needs the splits val and test, so name the data's one folder. For "
                "the answers to any files of questions, give -o a name that ends in .csv."
            )
        return str(folder)

    @classmethod
    def absence(cls, subject: str) -> str:
        return (
            f"{subject} is no folder with questions of {cls.task.upper()}. It needs "
            f"{', '.join(cls.names.values())}, there or in {cls.archive}/, or else TFRecord files."
        )


@dataclass(frozen=True, kw_only=True)
class VcrDataset(TaskDataset):
    """Reads Visual Commonsense Reasoning."""

    task: ClassVar[str] = "vcr"
    archive: ClassVar[str] = "vcr1annots"
    names: ClassVar[dict[str, str]] = {each: f"{each}.jsonl" for each in ("train", "val", "test")}
    listed: ClassVar[type[Listed[Any]]] = VcrFiles
    recorded: ClassVar[type[Recorded[Any]]] = VcrRecords


@dataclass(frozen=True, kw_only=True)
class TvqaDataset(TaskDataset):
    """Reads TVQA."""

    task: ClassVar[str] = "tvqa"
    archive: ClassVar[str] = "tvqa_qa_release"
    names: ClassVar[dict[str, str]] = {
        "train": "tvqa_train.jsonl",
        "val": "tvqa_val.jsonl",
        "test": "tvqa_test_public.jsonl",
    }
    listed: ClassVar[type[Listed[Any]]] = TvqaFiles
    recorded: ClassVar[type[Recorded[Any]]] = TvqaRecords


def _labelled(test: Split[Any]) -> Split[Any]:
    if not test.has_labels():
        raise UsageError(
            "The test questions have no labels, so they give no metric. `twinstep predict RUN ROOT "
            "-o PATH` writes the files for the leaderboard."
        )
    return test
