"""Groups consecutive segments into records, and makes a pretraining example of one on each read."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinstep import Batch, Draws
from twinstep_zoo.merlot_reserve.data.prose import Prose
from twinstep_zoo.merlot_reserve.data.segments import Segment
from twinstep_zoo.merlot_reserve.data.videos import Segments
from twinstep_zoo.merlot_reserve.examples import streams, views
from twinstep_zoo.merlot_reserve.examples.random_text import random_text
from twinstep_zoo.merlot_reserve.examples.streams import Row, Token
from twinstep_zoo.merlot_reserve.settings import Pretraining
from twinstep_zoo.merlot_reserve.tokens import PAD, Tokenizer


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
        s, training = self.settings, draws.stream == "train"
        grid = s.odd_step_grid if s.odd_step_grid and draws.step % 2 else s.output_grid
        examples = []
        for record, rng in zip(indices, generators(draws), strict=True):
            rows, takes = self.members(record)
            segments = [self.segments.store[row] for row in rows]
            framing = rng if training else None, not s.whole_frames, s.whole_frames
            frames = [views.patches(x.frame, grid, s.vit_patch_size, *framing) for x in segments]
            videos = (np.diff(takes, prepend=takes[0]) != 0).cumsum().astype(np.int32)
            context = self.segments.metadata(takes[0]), self.segments.prose
            example = self.masked(segments, videos, *context, rng)
            examples.append(example | {"images": np.stack(frames), "video_src_index": videos})
        return stacked(examples)

    def masked(
        self,
        segments: Sequence[Segment],
        videos: np.ndarray,
        metadata: Mapping[str, str],
        prose: Prose | None,
        rng: np.random.Generator,
    ) -> Batch:
        """Returns an example's clips, its streams with their pointers, and its hidden spans."""
        s, clips, rows = self.settings, [], []
        for number, (segment, video) in enumerate(zip(segments, videos, strict=True)):
            starts = views.clip_starts(len(segment.spectrogram), s.audio_seq_length, rng)
            clips.append(views.clips(segment, starts, s.audio_seq_length))
            rows += self._rows(segment, starts, number * self.seconds, video)
        first, second = np.sort(rng.permutation(s.clips)[: 2 * s.hidden_clips].reshape(2, -1))
        made = {
            "text2audio": streams.text2audio(s, rows, first.tolist(), rng),
            "audio2text": streams.audio2text(s, rows, second.tolist(), rng),
            "audio_text_matching": streams.audio_text_matching(
                s, rows, metadata, self.tokenizer, rng
            ),
        }
        if prose:
            made["random_text"] = random_text(s, prose, self.tokenizer, rng)
        spans = [span for stream in made.values() for span in stream.spans]
        example = {"audio_clips": np.concatenate(clips), "text_spans": padded_spans(s, spans)}
        for name, stream in made.items():
            for column, suffix in enumerate(("", "/audio_ptr", "/text_ptr")):
                example[name + suffix] = stream.sequences[..., column]
        return example

    def _rows(self, segment: Segment, starts: np.ndarray, offset: float, video: int) -> list[Row]:
        times = (offset + views.clip_times(starts, self.settings.audio_seq_length)).tolist()
        rows, reached = [Row([], start, end, video) for start, end in times], 0
        for word in segment.words:
            middle = offset + word.middle
            distances = [abs((row.start + row.end) / 2 - middle) for row in rows]
            reached = max(reached, distances.index(min(distances)))
            rows[reached].tokens += [
                Token(n, middle) for n in self.tokenizer.encode_word(word.text)
            ]
        return rows


def padded_spans(s: Pretraining, spans: Sequence[list[int]]) -> np.ndarray:
    length = s.text_span_length
    return np.array([(span + [PAD] * length)[:length] for span in spans], np.int32)


def generators(draws: Draws) -> list[np.random.Generator]:
    """Returns a generator for each example, since its number of draws depends on its words."""
    return [np.random.default_rng(seed) for seed in draws.integers("example", 2**63)]


def stacked(examples: Sequence[Batch]) -> Batch:
    return {name: np.stack([each[name] for each in examples]) for name in examples[0]}
