"""Groups consecutive segments into records, and makes a pretraining example of one on each read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinstep import Batch, Draws
from twinstep_zoo.merlot_reserve.data.segments import Moment, Segment, Token
from twinstep_zoo.merlot_reserve.data.videos import Segments
from twinstep_zoo.merlot_reserve.examples import pretraining
from twinstep_zoo.merlot_reserve.examples.random_text import passage
from twinstep_zoo.merlot_reserve.settings import Pretraining
from twinstep_zoo.merlot_reserve.tokens import Tokenizer

padded_spans = pretraining.padded_spans  # A release had it here.


@dataclass(frozen=True)
class Records:
    """Reads records of `num_segments` segments as pretraining examples.

    Each take's whole records come first. The takes' leftover segments follow, packed together.
    """

    settings: Pretraining
    segments: Segments
    tokenizer: Tokenizer
    seconds: float

    def __len__(self) -> int:
        return len(self.segments) // self.settings.num_segments

    @functools.cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each run of segments ends, in the records' order and in the store."""
        first, count = self.segments.takes[:, :2].T
        left = count % self.settings.num_segments
        stored_ends = np.concatenate([first + count - left, first + count])
        return np.concatenate([count - left, left]).cumsum(), stored_ends

    def members(self, record: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the store rows of a record's segments, and the take of each."""
        (ends, stored_ends), size = self._runs, self.settings.num_segments
        places = record * size + np.arange(size)
        runs = np.searchsorted(ends, places, "right")
        return stored_ends[runs] + places - ends[runs], runs % len(self.segments.takes)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        records = zip(map(self._material, indices), generators(draws), strict=True)
        return stacked([pretraining.example(self.settings, m, draws, rng) for m, rng in records])

    def _material(self, record: int) -> pretraining.Material:
        (rows, takes), prose, tokenizer = self.members(record), self.segments.prose, self.tokenizer
        fields = self.segments.metadata(takes[0])
        return pretraining.Material(
            moments=[self._moment(self.segments.store[row]) for row in rows],
            seconds=self.seconds,
            videos=(np.diff(takes, prepend=takes[0]) != 0).cumsum().astype(np.int32),
            metadata=[tokenizer.encode(f"{name}: {words}") for name, words in fields.items()],
            prose=functools.partial(passage, self.settings, prose, tokenizer) if prose else None,
            is_wordlike=tokenizer.is_wordlike,
        )

    def _moment(self, segment: Segment) -> Moment:
        encode = self.tokenizer.encode_word
        tokens = [Token(each, word.middle) for word in segment.words for each in encode(word.text)]
        return Moment(segment.frame, segment.spectrogram, segment.speed, tokens)


def generators(draws: Draws) -> list[np.random.Generator]:
    """Returns a generator for each example, since its number of draws depends on its words."""
    return [np.random.default_rng(seed) for seed in draws.integers("example", 2**63)]


def stacked(examples: Sequence[Batch]) -> Batch:
    return {name: np.stack([each[name] for each in examples]) for name in examples[0]}
