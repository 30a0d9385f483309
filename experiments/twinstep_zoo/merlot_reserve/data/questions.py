"""Implements `dataset=video_questions`: multiple-choice questions about videos or pictures."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from twinstep import Batch, Data, Draws, UsageError
from twinstep.caching import IndexBuilder, IndexContents, TextsWriter, indexed
from twinstep.datasets import in_format_1, stable_hash
from twinstep.files import normalised_name
from twinstep.settings import Within, as_number
from twinstep_zoo.merlot_reserve.data import media, splits
from twinstep_zoo.merlot_reserve.data.cues import as_typed
from twinstep_zoo.merlot_reserve.data.remarks import Account, Remarks
from twinstep_zoo.merlot_reserve.data.segments import Cut, Format, Segment, extract
from twinstep_zoo.merlot_reserve.data.settings import (
    BuiltIn,
    InRoot,
    Problems,
    VideoDataset,
    facts_of,
)
from twinstep_zoo.merlot_reserve.data.siblings import Folder, Video
from twinstep_zoo.merlot_reserve.data.store import LAYOUT, Shelf, Store, StoreWriter, store_folder
from twinstep_zoo.merlot_reserve.data.subtitles import Reading, Unusable, Word
from twinstep_zoo.merlot_reserve.settings import Reads
from twinstep_zoo.merlot_reserve.tasks.datasets import TaskDataset, TvqaDataset, VcrDataset

MOST_ANSWERS = 64
_AS_PUBLISHED: dict[str, Any] = {"vcr": {"segments": 1, "reads": "frames"}, "tvqa": {}}
"""Holds the settings that the experiments for VCR and TVQA give this dataset."""


@dataclass(frozen=True)
class Question:
    video: str
    question: str
    answers: list[str]
    label: int | None = None
    start: float = 0.0
    origin: str = ""
    """Names the file and the line that the question came from, for error messages."""


def read_questions(
    path: Path, labelled: bool, encoding: str | None = None, remarks: Remarks | None = None
) -> Iterator[Question]:
    noted = remarks or Remarks()
    try:
        encoding = noted.encoding(path, encoding)
        if not remarks:
            noted.report(path.parent)
        with path.open(encoding=encoding) as lines:
            for number, line in enumerate(lines, 1):
                if (line := line.lstrip("\ufeff")).strip():
                    yield _question(line, labelled, f"{path.name}, line {number}")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The questions in {path} cannot be read: {error}") from None


def _question(line: str, labelled: bool, origin: str) -> Question:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise UsageError(f"{origin} is not one JSON object: {error}") from None
    row = row if isinstance(row, dict) else {}
    answers, label = row.get("answers"), as_number(row.get("label"))
    start = as_number(row.get("start") or 0)
    count = len(answers) if isinstance(answers, list) else 0
    rules: dict[str, Any] = {
        "`video`, a path": isinstance(row.get("video"), str),
        "`question`, a text": isinstance(row.get("question"), str),
        f"`answers`, a list of 2 to {MOST_ANSWERS} texts": 2 <= count <= MOST_ANSWERS
        and all(type(each) in (str, int, float) for each in row["answers"]),
        f"`label`, from 0 to {count - 1}": not labelled or label in range(count),
        "a `start` in seconds, or none": start is not None and start >= 0,
    }
    if broken := next((rule for rule, holds in rules.items() if not holds), None):
        raise UsageError(f"{origin} needs {broken}.")
    video, texts = row["video"].replace("\\", "/"), [row["question"], *row["answers"]]
    right = int(label or 0) if labelled else None
    question, *texts = (str(each) if in_format_1() else as_typed(str(each)) for each in texts)
    return Question(video, question, texts, right, float(start or 0), origin)


def watch(
    video: Video,
    starts: Sequence[float],
    most: int,
    reads: Reads,
    form: Format,
    words: list[Word] | None = None,
) -> Iterator[tuple[int, Segment]]:
    """Yields up to `most` consecutive segments from each start, each with its number.

    The n-th segment from `starts[i]` has the number `most` × i + n.
    """
    survey = media.survey(video.path)
    if reads == "sound" and not survey.peak:
        raise Unusable("has no sound. Set `reads` to subtitles or frames")
    words = words or (video.words() if reads == "subtitles" else [])
    wanted: dict[int, Cut] = {}
    for number, start in enumerate(starts):
        if start and start >= survey.seconds:
            raise Unusable(f"ends at {survey.seconds:.1f} s, before the start at {start:g} s")
        count = min(most, max(1, round((survey.seconds - start) / form.seconds)))
        wanted |= {number * most + n: Cut(start + n * form.seconds) for n in range(count)}
    numbers = list(wanted)
    for place, segment in extract(video.path, list(wanted.values()), words, survey.peak, form):
        yield numbers[place], segment


@dataclass(frozen=True)
class Questions:
    """Holds the questions of one split, and reads their segments."""

    store: Store
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def question(self, number: int) -> Question:
        return Question(**json.loads(self.store.index.texts("questions")[self.rows[number]]))

    def segments(self, number: int) -> list[Segment]:
        first, count = self.store.index.columns["segments"].array[self.rows[number]]
        return [self.store[row] for row in range(first, first + count)]

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return {"answer": np.array([self.question(each).label for each in indices], np.int32)}

    def texts(self) -> Iterator[str]:
        for number in range(len(self)):
            yield from [(each := self.question(number)).question, *each.answers]
            yield " ".join(word.text for segment in self.segments(number) for word in segment.words)


class _Watched(NamedTuple):
    video: Video
    starts: list[float]

    def __str__(self) -> str:
        return str(self.video.path)


@dataclass(frozen=True, kw_only=True)
class _Asked(VideoDataset):
    questions: str = "questions.jsonl"
    """Names the file of questions, relative to the root."""
    segments: Annotated[int, Within(1, 16)] = 8
    """Limits how many segments a question covers, counted from its `start`."""
    reads: Reads = "sound"
    """Chooses what the model is given beside the frames. `frames` adds nothing."""

    def check(self) -> None:
        super().check()
        if not (self.folder / self.questions).is_file():
            raise UsageError(f"dataset.questions={self.questions} is not in {self.folder}.")

    def open(self) -> Data:
        self.check()
        shaping = LAYOUT, self.format, self.segments, self.reads, self.language, self.skip_damaged
        path = self.folder / self.questions
        index = indexed(
            self.cache, path, self._build, *shaping, self.reading, task="Preparing", splits=True
        )
        Problems(True, index.notes["left_out"]).warn(self.folder)
        Account(index.notes["account"]).report(self.folder)
        names = index.notes["videos"]
        assigned = splits.assign(self, dict(zip(names, index.notes["marks"], strict=True)))
        split_of = np.array([assigned[name] or "" for name in names])[index.columns["video"].array]
        store = Store(store_folder(self.cache), index)
        train, val, test = (
            Questions(store, np.flatnonzero(split_of == each)) for each in ("train", "val", "test")
        )
        facts = facts_of(self.format) | {"segments": self.segments, "reads": self.reads}
        return Data(
            train,
            val or None,
            f"{stable_hash(index.digest, ascii(splits.identity(assigned))):016x}",
            facts | {"answers": index.notes["answers"]},
            further={"test": lambda: test} if test else {},
            val_is_test=self.holds_out_test,
        )

    def _build(self, builder: IndexBuilder) -> IndexContents:
        builder.watch(path := self.folder / self.questions)
        about: dict[str, list[Question]] = {}
        for question in read_questions(path, True, self.encoding, remarks := Remarks()):
            about.setdefault(question.video, []).append(question)
        problems, account = Problems(self.skip_damaged), Account()
        account.add(vars(remarks))
        watched, writer = self._find(about, builder, problems), StoreWriter(builder, self.cache)
        prepare = functools.partial(self._prepare, writer.shelf, self.reading)
        results = builder.parts(list(watched.values()), prepare, lambda each: each.video.files)
        texts, spans, videos, marks = TextsWriter(), [], [], []
        names: list[str] = []
        for (name, (video, starts)), result in zip(watched.items(), results, strict=True):
            result = prepare(watched[name]) if writer.has_lost(result.get("record")) else result
            builder.digest(video.path.stat().st_size)
            if "problem" in result:
                problems.found[name] = result["problem"]
                continue
            row, numbers = writer.add(result["record"])
            found = np.unique(np.array(numbers) // self.segments, True, False, True)
            span_of = {start: (row + a, n) for start, _, a, n in zip(starts, *found, strict=True)}
            for each in about[name]:
                texts.append(json.dumps(vars(each)))
                builder.digest(vars(each) | {"origin": ""})
                spans.append(span_of[each.start])
                videos.append(len(names))
            names.append(normalised_name(Path(name).as_posix()))
            marks.append(result["marks"])
            account.add(result["remarks"], name[: name.rfind("/") + 1])
        problems.refuse(self.folder)
        if not names:
            problems.warn(self.folder)
            raise UsageError(f"{path} holds no question about a usable video.")
        for each in (each for name in problems.found for each in about[name]):
            account.skipped.add("question(s) about videos that are left out", each.origin)
        answers = max(len(each.answers) for questions in about.values() for each in questions)
        columns = writer.columns() | texts.columns("questions")
        columns |= {"segments": np.array(spans), "video": np.array(videos)}
        notes = {"left_out": problems.found, "videos": names, "marks": marks, "answers": answers}
        return columns, notes | {"account": account.notes}

    def _find(
        self, about: dict[str, list[Question]], builder: IndexBuilder, problems: Problems
    ) -> dict[str, _Watched]:
        folders, watched = functools.cache(Folder.listed), {}
        for name, questions in about.items():
            builder.watch((path := self.folder / name).parent)
            if path.is_file():
                video = folders(path.parent).video(path.name, self.language)
                watched[name] = _Watched(video, sorted({each.start for each in questions}))
            else:
                problems.found[name] = "does not exist"
        return watched

    def _prepare(self, shelf: Shelf, reading: Reading, each: _Watched) -> dict[str, Any]:
        video, remarks = each.video, Remarks()
        shaping = each.starts, self.segments, self.reads, self.format
        try:
            words = video.words(reading, remarks) if self.reads == "subtitles" else []
            record = shelf.put(video, lambda _: watch(video, *shaping, words), reading, *shaping)
            return {"record": record, "marks": video.marks(), "remarks": vars(remarks)}
        except Unusable as error:
            return {"problem": str(error)}


@dataclass(frozen=True, kw_only=True)
class VideoQuestions(_Asked, InRoot):
    """Reads a folder of videos or pictures, with a JSON Lines file of questions about them.

    A folder without that file may hold VCR or TVQA, which are then read as those datasets.
    """

    def check(self) -> None:
        if not self._published():
            super().check()

    def open(self) -> Data:
        return published.open() if (published := self._published()) else super().open()

    def _published(self) -> TaskDataset | None:
        if (self.folder / self.questions).is_file() or not self.folder.is_dir():
            return None
        shared = {each.name: getattr(self, each.name) for each in fields(TaskDataset)}
        kind = VcrDataset if self.reads == "frames" else TvqaDataset
        if not (dataset := kind(**shared)).is_here():
            raise UsageError(
                f"dataset.questions={self.questions} is not in {self.folder}, and "
                + kind.absence("that")
            )
        usual = VideoQuestions(**shared, **_AS_PUBLISHED[dataset.task])
        if idle := [name for name, value in vars(usual).items() if value != getattr(self, name)]:
            raise UsageError(
                f"dataset.{idle[0]} has no effect on {dataset.task.upper()}, which {self.folder} "
                f"holds. Use +experiment=merlot_reserve_{dataset.task}, and leave it out."
            )
        return dataset


@dataclass(frozen=True, kw_only=True)
class SlideshowQuestions(_Asked, BuiltIn):
    """Asks which of four names belongs to a slide of the built-in videos."""
