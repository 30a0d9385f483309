"""Reads TVQA as it is downloaded: `tvqa_train.jsonl` and so on, frames, sound and subtitles."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from twinstep.caching import IndexBuilder, cache_folder
from twinstep.errors import import_extra
from twinstep.images import Damaged
from twinstep_zoo.merlot_reserve.tasks import pictures, tvqa_clips
from twinstep_zoo.merlot_reserve.tasks.listed import Listed, Prepared, Row, require, whole_number
from twinstep_zoo.merlot_reserve.tasks.questions import TVQA_CHOICES, TvqaQuestion
from twinstep_zoo.merlot_reserve.tasks.tvqa_segments import stored_bands
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Vocabulary
from twinstep_zoo.merlot_reserve.tokens import START

_ANSWERS = tuple(f"a{number}" for number in range(TVQA_CHOICES))
_SECONDS = r"\s*(\d{1,6}(?:\.\d*)?|nan)\s*"
_INTERVAL = re.compile(f"{_SECONDS}-{_SECONDS}", re.IGNORECASE)
_MOST_QUESTIONS = 10**12


class TvqaFiles(Listed[TvqaQuestion]):
    fields = "qid", "vid_name", "ts", "q", *_ANSWERS
    label_fields = ("answer_idx",)

    @property
    def store(self) -> Path:
        return cache_folder(self.reading.cache) / "tvqa"

    def texts(self) -> Iterator[str]:
        for row in map(self.row, range(len(self))):
            yield from [row["located"], row["question"], *row["answers"], *row["subtitles"]]

    def _checked(self, values: Row) -> tuple[str, Row]:
        times = _INTERVAL.fullmatch(str(values["ts"]))
        rules: Row = {f"`{n}`, a text": isinstance(values[n], str) for n in ("vid_name", "q")}
        rules |= {f"`{n}`, a text": type(values[n]) in (str, int, float) for n in _ANSWERS}
        require(rules | {'`ts`, seconds such as "1.2-8.5"': times})
        assert times
        interval = [float(each) for each in times.groups()]
        labelled = self.reading.labelled
        return values["vid_name"], {
            "id": f"{whole_number(values, 'qid', _MOST_QUESTIONS):06d}",
            "question": values["q"],
            "answers": [str(values[name]) for name in _ANSWERS],
            "interval": None if np.isnan(interval).any() else interval,  # Some are "NaN-NaN".
            "label": whole_number(values, "answer_idx", TVQA_CHOICES) if labelled else None,
        }

    def _prepared(self, about: dict[str, list[str]], builder: IndexBuilder) -> Iterator[Prepared]:
        import_extra("av", "video")
        self.store.mkdir(parents=True, exist_ok=True)
        searched: list[Path] = []
        paths = tvqa_clips.find(self.root, about, searched)
        clips = [tvqa_clips.Clip(name, paths[name], rows) for name, rows in about.items()]
        work = functools.partial(tvqa_clips.prepare, self.root, self.store, self.reading.encoding)
        if lacking := [clip for clip in clips if not clip.is_whole]:
            for folder in searched:
                builder.watch(folder)
            if not self.reading.skip_damaged:  # Say so now, and not after hours of preparing.
                yield from map(work, lacking)
                return
        results = builder.parts(clips, work, lambda clip: clip.paths.values())
        for clip, result in zip(clips, results, strict=True):
            # A stored result does not know of a mended frame, or of a cache that was cleaned.
            if result["problems"] or not (self.store / result["file"]).exists():
                result = work(clip)
            if "file" in result:
                builder.watch(self.store / result["file"])
            yield result

    def _question(self, row: Row, vocabulary: Vocabulary) -> TvqaQuestion:
        where, encode = row["files"], vocabulary.encode
        frames = [pictures.opened(self.root / where["frames"] / name) for name in row["frames"]]
        return TvqaQuestion(
            id=row["id"],
            query=[*encode(row["located"]), START, *encode(row["question"])],
            answers=[encode(each) for each in row["answers"]],
            frames=[pictures.shrunk(each) for each in frames],
            spectrogram=self._spectrogram(where),
            subtitles=[encode(each) for each in row["subtitles"]],
            label=row["label"],
        )

    def _spectrogram(self, where: Row) -> np.ndarray:
        path = self.store / where["spectrograms"]
        bounds = itertools.pairwise(itertools.accumulate(where["sizes"], initial=where["offset"]))
        try:
            content = pictures.content_of(path)
            found = [stored_bands(content[a:b], where["magic"], path) for a, b in bounds]
        except Damaged as error:
            raise Damaged(f"{error}. Remove it if it is there, and repeat the command") from None
        return np.concatenate(found)
