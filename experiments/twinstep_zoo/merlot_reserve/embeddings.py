"""Implements `predict -o FILE.npz`, which writes unit vectors of videos' segments and of texts."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from twinstep import Batch, Predictor, UsageError, terminal
from twinstep.caching import Meter
from twinstep.datasets import Skipped
from twinstep.errors import listing
from twinstep_zoo import archives
from twinstep_zoo.merlot_reserve import zero_shot
from twinstep_zoo.merlot_reserve.data import media
from twinstep_zoo.merlot_reserve.data.questions import watch
from twinstep_zoo.merlot_reserve.data.remarks import Remarks
from twinstep_zoo.merlot_reserve.data.segments import Format, Segment
from twinstep_zoo.merlot_reserve.data.siblings import Folder, Video
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable
from twinstep_zoo.merlot_reserve.examples import prompts, views
from twinstep_zoo.merlot_reserve.examples.pretraining import padded_spans
from twinstep_zoo.merlot_reserve.examples.records import stacked
from twinstep_zoo.merlot_reserve.examples.routing import route_prompts
from twinstep_zoo.merlot_reserve.settings import CLIPS, Pretraining
from twinstep_zoo.merlot_reserve.tokens import MASK, Tokenizer

MOST_CHARACTERS = 256
"""Limits the length of a clip's entry in the array `subtitle`."""
_TEXTS_AT_ONCE, _WINDOWS_AT_ONCE = 256, 4

T = TypeVar("T")


class _Window(NamedTuple):
    """Holds consecutive segments that the joint encoder sees together."""

    video: Path
    first: int
    segments: list[Segment]


def predict(
    s: Pretraining, ask: zero_shot.Ask, predictor: Predictor, inputs: Sequence[str], output: Path
) -> None:
    if ask.segment is not None:
        raise UsageError(
            "model.ask.segment has no effect on embeddings, which have a row for every segment."
        )
    paths, texts = _videos_and_texts(inputs)
    videos = _checked_videos(paths, ask)
    embedder = _Embedder(s, ask, predictor, zero_shot.tokenizer_of(s, predictor), Skipped())
    for some in _in_parts(texts, _TEXTS_AT_ONCE):  # A text that is too long shows at once.
        zero_shot.spans_of(s, some, embedder.tokenizer)
    count = 0
    with archives.writing(output) if predictor.writes else contextlib.nullcontext() as archive:
        of_videos = embedder.of_videos(videos) if videos else ()
        for rows in itertools.chain(embedder.of_texts(texts), of_videos):
            count += len(rows.get("video", ()))
            if archive:
                for name, column in rows.items():
                    archive.extend(name, column)
    embedder.cut.report("the subtitles")
    terminal.say(
        f"Wrote the embeddings of {count:,} segment(s) of {len(paths):,} video(s), and of "
        f"{len(texts):,} text(s), to {terminal.pasteable(output)}"
    )


def _videos_and_texts(inputs: Sequence[str]) -> tuple[list[Path], list[str]]:
    videos, texts = zero_shot.videos_and_texts(inputs)
    for word in filter(zero_shot.is_text, inputs):
        if os.path.lexists(word) or word.endswith("/"):
            raise UsageError(
                f"{word} looks like a path, but is no video, .txt file or folder written as in "
                "clips/. To embed it as a text, put it in a .txt file."
            )
    if not videos and not texts:
        raise UsageError("Found no video and no text among the inputs.")
    return videos, texts


def _checked_videos(paths: Sequence[Path], ask: zero_shot.Ask) -> list[Video]:
    """Refuses what shows without decoding, before hours go into the other videos."""
    videos, listed = [], functools.lru_cache(1)(Folder.listed)
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{path} does not exist.")
        videos.append(video := listed(path.parent).video(path.name, ask.language))
        with _naming(path):
            if not media.has_sound_track(path) and ask.reads == "sound":
                raise Unusable("has no sound. Set model.ask.reads to subtitles or frames")
            if video.subtitles or ask.reads == "subtitles":
                video.words(remarks=Remarks())  # The second reading reports the remarks.
    if bare := [each.path.name for each in videos if not each.subtitles]:
        wanted = f" for model.ask.language={ask.language}" if ask.language else ""
        terminal.warn(
            f"{len(bare):,} video(s) have no subtitles{wanted}, so their subtitle_embedding is "
            f"zero: {listing(bare)}"
        )
    return videos


@contextlib.contextmanager
def _naming(video: Path) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise UsageError(f"{video} {error}.") from None


@dataclass(frozen=True)
class _Embedder:
    settings: Pretraining
    ask: zero_shot.Ask
    predictor: Predictor
    tokenizer: Tokenizer
    cut: Skipped
    """Counts the clips whose subtitles are too long for a span."""

    @property
    def form(self) -> Format:
        facts = self.predictor.facts
        return Format(facts["segment_seconds"], tuple(facts["frame_size"]))

    def of_texts(self, texts: Sequence[str]) -> Iterator[Batch]:
        kind = f"U{max(map(len, texts), default=0)}"
        for some in _in_parts(texts, _TEXTS_AT_ONCE):
            spans = zero_shot.spans_of(self.settings, some, self.tokenizer)
            yield {"text": np.array(some, kind), "text_embedding": self._of_spans(spans)}

    def of_videos(self, videos: Sequence[Video]) -> Iterator[Batch]:
        kind = f"U{max(len(str(each.path)) for each in videos)}"
        for windows in _in_parts(self._windows(videos), _WINDOWS_AT_ONCE):
            names = [str(each.video) for each in windows for _ in each.segments]
            numbers = np.array([w.first + n for w in windows for n in range(len(w.segments))])
            starts = self.ask.start + self.form.seconds * numbers
            places = {"video": np.array(names, kind), "start": starts}
            places["end"] = starts + self.form.seconds
            yield places | self._of_windows(windows) | self._of_subtitles(windows)

    def _windows(self, videos: Sequence[Video]) -> Iterator[_Window]:
        size = self.settings.group_segments
        with Meter(f"Embedding {len(videos):,} video(s)", "segments") as meter:
            meter.total = len(videos)
            for video in videos:
                for number, some in enumerate(_in_parts(self._segments(video), size)):
                    yield _Window(video.path, number * size, some)
                    meter.tick(len(some))
                meter.done += 1

    def _segments(self, video: Video) -> Iterator[Segment]:
        ask, most = self.ask, math.ceil(3600 * media.MOST_HOURS / self.form.seconds)
        with _naming(video.path):
            words = video.words() if video.subtitles else None
            for _, segment in watch(video, [ask.start], most, ask.reads, self.form, words):
                yield segment

    def _of_windows(self, windows: Sequence[_Window]) -> Batch:
        """Encodes a window once for each of its segments, with the prompt in that one's place."""
        s, prompt, examples = self.settings, self.ask.tokens(self.tokenizer), []
        for _, _, segments in windows:
            places = np.minimum(range(s.group_segments), len(segments) - 1).tolist()
            sequences = [
                zero_shot.sequence(s, self.ask, segments, at, self.tokenizer) for at in places
            ]
            seen = prompts.sights_and_sounds(s, segments, s.group_segments)
            examples.append(prompts.as_columns(sequences) | seen)
        batch = stacked(examples)
        found = self.predictor.call("embed", route_prompts(s, batch, prompt.count(MASK)))
        present = batch["present"] > 0
        masks, clips = (
            found[name].reshape(*present.shape, -1, s.hidden_size)[present]
            for name in ("masks", "clips")
        )
        frames = found["frames"][present]
        return {"frame_embedding": frames, "audio_embedding": clips, "mask_embedding": masks}

    def _of_subtitles(self, windows: Sequence[_Window]) -> Batch:
        """Embeds what is said during each clip. Where that is nothing, the vector is zero."""
        s, said, spans = self.settings, [], []
        for video, _, segments in windows:
            for words in (each for segment in segments for each in self._by_clip(segment)):
                said.append(" ".join(words))
                spans.append([n for word in words for n in self.tokenizer.encode_word(word)])
                if len(spans[-1]) > s.text_span_length:
                    what = f"span end(s) past model.text_span_length={s.text_span_length}"
                    self.cut.add(what, f"{video.name} {said[-1][:40]}")
        vectors = self._of_spans(padded_spans(s, spans))
        vectors[[not each for each in spans]] = 0
        return {
            "subtitle": np.array(said, f"U{MOST_CHARACTERS}").reshape(-1, CLIPS),
            "subtitle_embedding": vectors.reshape(-1, CLIPS, s.hidden_size),
        }

    def _by_clip(self, segment: Segment) -> list[list[str]]:
        length, words = self.settings.audio_seq_length, segment.words
        times = views.clip_times(views.clip_starts(len(segment.spectrogram), length), length)
        clips = views.clips_at([word.middle for word in words], times)
        return [[w.text for w, c in zip(words, clips, strict=True) if c == n] for n in range(CLIPS)]

    def _of_spans(self, spans: np.ndarray) -> np.ndarray:
        return np.array(self.predictor.call("labels", {"text_spans": spans})["vectors"])


def _in_parts(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part
