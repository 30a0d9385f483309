"""Defines the models for VCR and TVQA: the data that both twins share, and `predict`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from twinstep import Batch, Data, Draws, Facts, Predictor, RunError, UsageError, terminal
from twinstep.caching import Meter, usable_cores
from twinstep.datasets import stable_hash
from twinstep.settings import OPERATIONAL, Positive, SettingError
from twinstep_zoo.merlot_reserve import reports, tokens
from twinstep_zoo.merlot_reserve.data.tfrecords import DamagedRecord
from twinstep_zoo.merlot_reserve.examples.records import generators, stacked
from twinstep_zoo.merlot_reserve.settings import Backbone, Grid
from twinstep_zoo.merlot_reserve.tasks import examples, leaderboards
from twinstep_zoo.merlot_reserve.tasks.datasets import TvqaDataset, VcrDataset
from twinstep_zoo.merlot_reserve.tasks.leaderboards import Entry
from twinstep_zoo.merlot_reserve.tasks.questions import (
    TVQA_CHOICES,
    TVQA_CLIP_FRAMES,
    TVQA_SEGMENTS,
    VCR_CHOICES,
    Split,
)
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Vocabulary, for_records, known_tokenizer

_SCORE_DEVIATION = 0.01
_PREDICTED_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class Task(Backbone):
    """Holds what the two tasks have in common."""

    output_grid: Grid = (18, 32)
    """Sets the rows and columns of patches in a frame."""

    ensemble_methods: ClassVar[tuple[str, ...]] = ("probabilities",)
    name: ClassVar[str]
    headline: ClassVar[str]
    """Names the metric that the task's leaderboard ranks by."""
    first_frame: ClassVar[int]
    """Gives the segment of the first frame."""

    def example(self, asked: Any, vocabulary: Vocabulary, rng: np.random.Generator | None) -> Batch:
        raise NotImplementedError

    def blank_example(self) -> Batch:
        """Returns zeros in the shapes of a labelled example."""
        raise NotImplementedError

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if name == "score":
            return _SCORE_DEVIATION * rng.standard_normal(shape, np.float32)
        return super().initial(name, shape, rng)

    def check(self, facts: Facts) -> None:
        if facts.get("task") != self.name:
            raise UsageError(f"A model for {self.name.upper()} needs dataset={self.name}.")

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        used = [data.val] if data.only_held_out else [data.train, data.val]
        splits = [each for each in used if isinstance(each, Split)]
        if not (data.only_held_out or isinstance(data.train, Split)):
            raise UsageError(f"dataset.root has no training split of {self.name.upper()}.")
        if splits[0].is_tokenized:
            vocabulary, tokenizer = for_records(self, data.facts)
        else:
            tokenizer = known_tokenizer(self, data.facts, needed=data.only_held_out)
            tokenizer = tokenizer or self._new_tokenizer(splits[0])
            vocabulary = Vocabulary(self.vocab_size, tokenizer)
        sources = [Examples(self, each, vocabulary) for each in splits]
        for source in filter(None, sources):  # Refuse the wrong kind of records before compiling.
            source.example(0, None)
        # Evaluation asks whether there are training examples, which would open all their files.
        train, val = sources[0], sources[-1] if data.val is not None else None
        known = {"tokenizer": tokenizer.json} if tokenizer else {}
        return replace(
            data,
            train=train,
            val=val,
            fingerprint=f"{stable_hash(*(each.digest for each in splits), *known.values()):016x}",
            facts={**data.facts, **known, "finetuned_on": self.name},
        )

    def _new_tokenizer(self, split: Split[Any]) -> tokens.Tokenizer:
        if self.vocab_size < tokens.SMALLEST_TRAINED:
            raise UsageError(
                f"model.vocab_size={self.vocab_size} has no room for every byte and the special "
                f"tokens. Use at least {tokens.SMALLEST_TRAINED}."
            )
        return tokens.train(split.texts(), self.vocab_size)

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        return facts, examples.routed(self, stacked([self.blank_example()]), self.first_frame)

    def _answers(
        self, predictor: Predictor, split: Split[Any]
    ) -> Iterator[tuple[int, Any, np.ndarray]]:
        """Yields each question's number, the question, and its probabilities, (group, choice)."""
        if not split:
            raise UsageError("The records hold no question.")
        if split.is_tokenized:
            vocabulary = for_records(self, predictor.facts)[0]
        else:
            tokenizer = known_tokenizer(self, predictor.facts, needed=True)
            vocabulary = Vocabulary(self.vocab_size, tokenizer)

        def read(number: int) -> tuple[Any, Batch]:
            asked = split.question(number, vocabulary)
            return asked, self.example(asked, vocabulary, None)

        with ThreadPoolExecutor(usable_cores()) as pool, Meter("Answering", "questions") as meter:
            meter.total = len(split)
            for first in range(0, len(split), _PREDICTED_AT_ONCE):
                numbers = range(first, min(first + _PREDICTED_AT_ONCE, len(split)))
                questions, laid_out = zip(*pool.map(read, numbers), strict=True)
                batch = examples.routed(self, stacked(laid_out), self.first_frame)
                found = predictor.call("probabilities", batch)["probabilities"]
                for number, asked, probabilities in zip(numbers, questions, found, strict=True):
                    if not np.isfinite(probabilities).all():
                        raise RunError(f"{split.place(number)} gets scores that are not finite.")
                    meter.advance()
                    yield number, asked, probabilities


@dataclass(frozen=True, kw_only=True)
class Vcr(Task):
    """Picks the answer to a question about a picture, and the rationale for that answer."""

    lang_seq_len: Positive = 144
    """Sets the length that a prompt is padded or cut to, with its MASK."""

    name: ClassVar[str] = "vcr"
    headline: ClassVar[str] = "q2ar_acc"
    first_frame: ClassVar[int] = 0

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.merlot_reserve.tasks.flax_twin import VcrScorer

        return VcrScorer(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.merlot_reserve.tasks.torch_twin import VcrScorer

        return VcrScorer(self)

    def example(self, asked: Any, vocabulary: Vocabulary, rng: np.random.Generator | None) -> Batch:
        return examples.of_vcr(self, asked, vocabulary.separators, rng)

    def blank_example(self) -> Batch:
        return examples.blank(self, VCR_CHOICES) | {"images": self.blank(1)["images"][0]}

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        """Writes the leaderboard's table for a file of questions, or a folder's test split."""
        reports.require_csv(output)
        leaderboards.check_output(output, is_folder=False)
        splits = [VcrDataset.asked_in(each, "test") for each in inputs]
        answers: dict[str, np.ndarray] = {}
        unanswered = np.full((1 + VCR_CHOICES, VCR_CHOICES), np.nan, np.float32)
        for split in splits:
            for number, asked, found in self._answers(predictor, split):
                # A test question has four records, each with the rationales for one answer.
                groups = answers.setdefault(asked.id, unanswered.copy())
                rows = [1 + stated for stated in asked.rationale_queries]
                if not np.isnan(groups[rows]).all():
                    raise UsageError(f"{split.place(number)} repeats the question {asked.id}.")
                groups[[0, *rows]] = found
        if partial := [name for name, groups in answers.items() if np.isnan(groups).any()]:
            raise UsageError(
                f"{len(partial):,} question(s) lack the record for one of their answers, such as "
                f"{partial[0]}. The leaderboard needs all four, which only test records have."
            )
        leaderboards.compare_size(self.name, "test", len(answers))
        if predictor.writes:
            leaderboards.write_vcr(output, answers)
        terminal.say(f"Wrote {len(answers):,} questions to {terminal.pasteable(output)}")


@dataclass(frozen=True, kw_only=True)
class Tvqa(Task):
    """Picks the answer to a question about a clip, once with its subtitles and once with sound."""

    lang_seq_len: Positive = 256
    """Sets the length that a prompt, with the subtitles or the sound, is padded or cut to."""
    leaderboard: Annotated[Entry, OPERATIONAL] = field(default_factory=Entry)
    """Describes the submission that `predict` writes."""

    name: ClassVar[str] = "tvqa"
    headline: ClassVar[str] = "joint_acc"
    first_frame: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.audio_seq_length != TVQA_CLIP_FRAMES:
            raise SettingError(
                f"audio_seq_length={self.audio_seq_length} does not fit TVQA, whose clips have "
                f"{TVQA_CLIP_FRAMES} frames. Add model.audio_seq_length={TVQA_CLIP_FRAMES}, with "
                "which the same weights work."
            )

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.merlot_reserve.tasks.flax_twin import TvqaScorer

        return TvqaScorer(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.merlot_reserve.tasks.torch_twin import TvqaScorer

        return TvqaScorer(self)

    def example(self, asked: Any, vocabulary: Vocabulary, rng: np.random.Generator | None) -> Batch:
        return examples.of_tvqa(self, asked, vocabulary.separators, rng)

    def blank_example(self) -> Batch:
        video = {name: each[0] for name, each in self.blank(TVQA_SEGMENTS).items()}
        return examples.blank(self, TVQA_CHOICES) | video

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        """Writes the leaderboard's three archives into a folder, or else a table of answers."""
        is_table = output.suffix.lower() == ".csv"
        leaderboards.check_output(output, is_folder=not is_table)
        if is_table:
            splits = [TvqaDataset.asked_in(each, "test") for each in inputs]
            answers = self._by_id(predictor, splits)
            if predictor.writes:
                leaderboards.write_tvqa_table(output, answers)
            terminal.say(f"Wrote {len(answers):,} questions to {terminal.pasteable(output)}")
            return
        if output.suffix.lower() == ".zip":
            raise UsageError(f"-o {output.name} should name a folder, as there are three archives.")
        root = TvqaDataset.folder_of(inputs)
        both = {name: TvqaDataset.asked_in(root, name) for name in leaderboards.TVQA_FILES}
        for name, split in both.items():
            leaderboards.compare_size(self.name, name, len(split))
        found = {name: self._by_id(predictor, [split]) for name, split in both.items()}
        if predictor.writes:
            leaderboards.write_tvqa(output, found, self.leaderboard, predictor.ensemble_size > 1)
        terminal.say(f"Wrote text.zip, audio.zip and joint.zip to {terminal.pasteable(output)}")

    def _by_id(self, predictor: Predictor, splits: Sequence[Split[Any]]) -> dict[str, np.ndarray]:
        answers: dict[str, np.ndarray] = {}
        for split in splits:
            for number, asked, found in self._answers(predictor, split):
                if asked.id in answers:
                    raise UsageError(f"{split.place(number)} repeats the question {asked.id}.")
                answers[asked.id] = found
        return answers


@dataclass(frozen=True)
class Examples:
    """Reads a split as the twins' batches."""

    task: Task
    split: Split[Any]
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.split)

    def example(self, number: int, rng: np.random.Generator | None) -> Batch | None:
        """Returns None for a damaged record that is to be skipped."""
        try:
            asked = self.split.question(number, self.vocabulary)
        except DamagedRecord as error:
            if not self.split.reading.skip_damaged:
                raise error.refusal() from None
            terminal.warn(f"{error} It is skipped.")
            return None
        return self.task.example(asked, self.vocabulary, rng)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        found = [
            self.example(int(number), rng if draws.stream == "train" else None)
            for number, rng in zip(indices, generators(draws), strict=True)
        ]
        batch = stacked([each or self.task.blank_example() for each in found])
        if self.split.reading.skip_damaged and self.split.is_tokenized:
            damaged = np.array([each is None for each in found])
            batch |= {"weight": (~damaged).astype(np.float32), "damaged": damaged}
        return examples.routed(self.task, batch, self.task.first_frame)


TASKS: dict[str, type[Task]] = {each.name: each for each in (Vcr, Tvqa)}
