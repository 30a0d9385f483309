"""Reads the TFRecords that the original's `prep_data.py` scripts write for VCR and TVQA."""

import functools
import re
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import UsageError, terminal
from twinstep.errors import listing
from twinstep.images import Damaged
from twinstep_zoo.merlot_reserve.data.tfrecords import Record, RecordFiles
from twinstep_zoo.merlot_reserve.tasks.questions import (
    TVQA_CHOICES,
    TVQA_SEGMENTS,
    VCR_CHOICES,
    Q,
    Reading,
    Split,
    TvqaQuestion,
    VcrQuestion,
)
from twinstep_zoo.merlot_reserve.tasks.tvqa_segments import stored_bands
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Tokens, Vocabulary

_SHARD = re.compile(r"(.*?)(\d+)of(\d{1,5})(\.\w+)")
_CONDITIONED = re.compile(r"(.*)-qar-conditioned_on_a([0-3])")


@dataclass
class Recorded(Split[Q]):
    files: dict[str, int]
    """Maps each file to its size."""
    reading: Reading

    is_tokenized = True

    @abstractmethod
    def _question(self, record: Record, vocabulary: Vocabulary) -> Q: ...

    @functools.cached_property
    def records(self) -> RecordFiles:
        if missing := _missing_shards(list(self.files)):
            message = f"By the names of the other files, these are missing: {listing(missing)}."
            if not self.reading.labelled:
                raise UsageError(f"{message} A leaderboard needs every question.")
            terminal.warn(message)
        return RecordFiles.open(self.files, self.reading.cache, self.reading.skip_damaged)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def digest(self) -> str:
        return self.records.digest

    def place(self, number: int) -> str:
        return str(self.records[number].place)

    def has_labels(self) -> bool:
        return False  # Test records have zeros in their place.

    def question(self, number: int, vocabulary: Vocabulary) -> Q:
        record = self.records[number]
        try:
            return self._question(record, vocabulary)
        except Damaged as error:
            raise record.damaged(str(error)) from None


class VcrRecords(Recorded[VcrQuestion]):
    def _question(self, record: Record, vocabulary: Vocabulary) -> VcrQuestion:
        name, labels = record.text("id"), None
        if of_test := _CONDITIONED.fullmatch(name):
            if self.reading.labelled:
                raise record.damaged(f"is the test question {name}, which has no labels")
            name, stated = of_test[1], int(of_test[2])
        else:
            labels = (
                _label(record, "qa_label", VCR_CHOICES),
                _label(record, "qar_label", VCR_CHOICES),
            )
            stated = labels[0]
        tokens = functools.partial(_tokens, record, vocabulary)
        return VcrQuestion(
            id=name,
            picture=record.picture("image"),
            # In `image_fliplr` only the boxes are mirrored, so it only says whether to mirror.
            may_mirror=record.binary("image_fliplr") != record.binary("image"),
            query=tokens("qa_query"),
            answers=[tokens(f"qa_choice_{n}") for n in range(VCR_CHOICES)],
            rationale_queries={stated: tokens("qar_query")},
            rationales=[tokens(f"qar_choice_{n}") for n in range(VCR_CHOICES)],
            labels=labels if self.reading.labelled else None,
        )


class TvqaRecords(Recorded[TvqaQuestion]):
    def _question(self, record: Record, vocabulary: Vocabulary) -> TvqaQuestion:
        count, magic = record.integer("num_frames"), record.number("magic_number")
        if not 1 <= count <= TVQA_SEGMENTS:
            raise record.damaged(f"has num_frames={count}, and not 1 to {TVQA_SEGMENTS}")
        if magic <= 0:
            raise record.damaged(f"has magic_number={magic}, which is not positive")
        segments = [f"c{number:02d}" for number in range(count)]
        sounds = [f"{each}/spec_encoded" for each in segments]
        tokens = functools.partial(_tokens, record, vocabulary)
        return TvqaQuestion(
            id=record.text("id").partition("~")[0],
            query=tokens("qa_query"),
            answers=[tokens(f"qa_choice_{n}") for n in range(TVQA_CHOICES)],
            frames=[record.picture(f"{each}/image_encoded") for each in segments],
            spectrogram=np.concatenate([stored_bands(record.binary(n), magic, n) for n in sounds]),
            subtitles=[tokens(f"{each}/sub") for each in segments],
            label=_label(record, "qa_label", TVQA_CHOICES) if self.reading.labelled else None,
        )


def _tokens(record: Record, vocabulary: Vocabulary, name: str) -> Tokens:
    return list(record.tokens(name, vocabulary.size).tolist())


def _label(record: Record, name: str, choices: int) -> int:
    if (label := record.integer(name)) not in range(choices):
        raise record.damaged(f"has {name}={label}, and not 0 to {choices - 1}")
    return label


def _missing_shards(files: list[str]) -> list[str]:
    """Returns the names that are absent from sets of files such as `test003of008.tfrecord`."""
    names = {Path(file).name for file in files}
    shards = filter(None, map(_SHARD.fullmatch, names))
    sets = {(each[1], len(each[2]), each[3], each[4]) for each in shards}
    expected = {
        f"{stem}{number:0{digits}d}of{count}{suffix}"
        for stem, digits, count, suffix in sets
        for number in range(int(count))
    }
    return sorted(expected - names)
