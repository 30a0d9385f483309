"""Defines a decoded question, which is the same from a dataset's own files and from records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from PIL import Image

from twinstep import Batch, Draws
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Tokens, Vocabulary

VCR_CHOICES, TVQA_CHOICES = 4, 5
TVQA_SEGMENTS, TVQA_CLIP_FRAMES = 7, 60


@dataclass(frozen=True)
class VcrQuestion:
    id: str
    picture: Image.Image
    """Holds the picture with its boxes drawn."""
    may_mirror: bool
    query: Tokens
    answers: list[Tokens]
    rationale_queries: dict[int, Tokens]
    """Maps an answer to the query that states it. A labelled question has only the right one."""
    rationales: list[Tokens]
    labels: tuple[int, int] | None
    """Holds the right answer and the right rationale."""


@dataclass(frozen=True)
class TvqaQuestion:
    id: str
    query: Tokens
    answers: list[Tokens]
    frames: list[Image.Image]
    """Holds the middle frame of each segment that lies within the clip."""
    spectrogram: np.ndarray
    """Holds those segments' sound end to end, as (frame, band)."""
    subtitles: list[Tokens]
    label: int | None


@dataclass(frozen=True)
class Reading:
    """Holds the dataset's settings that reading its files needs."""

    labelled: bool
    """Requires the right answers. Otherwise they are ignored."""
    cache: str | None = None
    encoding: str | None = None
    skip_damaged: bool = False


Q = TypeVar("Q", VcrQuestion, TvqaQuestion)


class Split(ABC, Generic[Q]):
    """Gives the questions of one split. Nothing is opened before it is needed."""

    reading: Reading
    is_tokenized: bool = False
    """Says that the texts are stored as the original's tokens, and need no tokenizer."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """Returns a fingerprint of the questions, which does not depend on where they lie."""

    @abstractmethod
    def question(self, number: int, vocabulary: Vocabulary) -> Q: ...

    @abstractmethod
    def place(self, number: int) -> str:
        """Returns the file and the line or record of a question, for a message."""

    @abstractmethod
    def has_labels(self) -> bool:
        """Says whether these questions, as a test split, come with their right answers."""

    def texts(self) -> Iterator[str]:
        """Yields what a new tokenizer is trained on."""
        return iter(())

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        """Returns what tells these questions from others. The model's `prepare_data` reads them."""
        return {"question": np.asarray(indices) ^ int(self.digest[:15], 16)}
