"""Defines finetuning for multiple choice, which scores each answer at a MASK that follows it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from twinstep import Batch, Data, Draws, Facts, Predictor, UsageError, terminal
from twinstep.datasets import stable_hash
from twinstep.settings import OPERATIONAL, SettingError
from twinstep_zoo.merlot_reserve import reports, tokens
from twinstep_zoo.merlot_reserve.data.questions import Question, Questions, read_questions
from twinstep_zoo.merlot_reserve.data.segments import Segment
from twinstep_zoo.merlot_reserve.examples import prompts
from twinstep_zoo.merlot_reserve.examples.records import generators, stacked
from twinstep_zoo.merlot_reserve.examples.routing import route_prompts
from twinstep_zoo.merlot_reserve.examples.streams import Piece, laid_out
from twinstep_zoo.merlot_reserve.examples.vocabulary import tokenizer_for
from twinstep_zoo.merlot_reserve.settings import CLIPS, Backbone
from twinstep_zoo.merlot_reserve.tasks.definitions import TASKS, Task, Tvqa
from twinstep_zoo.merlot_reserve.tasks.leaderboards import Entry


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(Backbone):
    """Answers questions about videos. On VCR or TVQA, it hands over to that task's model."""

    leaderboard: Annotated[Entry, OPERATIONAL] = field(default_factory=Entry)
    """Describes the submission that `predict` writes, after finetuning on TVQA."""

    ensemble_methods: ClassVar[tuple[str, ...]] = Task.ensemble_methods

    def task_of(self, facts: Facts) -> Task | None:
        """Returns the task's model with these settings. Those at their defaults take the task's."""
        if self.leaderboard != Entry() and facts.get("task") != Tvqa.name:
            raise UsageError("model.leaderboard has no effect, since the data is not TVQA.")
        if "task" not in facts:
            return None
        usual = vars(MultipleChoice())
        changed = {name: value for name, value in vars(self).items() if value != usual[name]}
        changed["output_grid"] = self.output_grid  # The experiments name it, so it is always meant.
        try:
            return TASKS[facts["task"]](**changed)
        except SettingError as error:
            raise UsageError(f"model.{error}") from None

    def for_data(self, facts: Facts) -> Backbone:
        return self.task_of(facts) or self

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.merlot_reserve.flax_twin import Chooser

        return Chooser(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.merlot_reserve.torch_twin import Chooser

        return Chooser(self)

    def check(self, facts: Facts) -> None:
        if self.task_of(facts):
            return
        super().check(facts)
        if "answers" not in facts:
            raise UsageError("Multiple choice needs questions, such as dataset=video_questions.")

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        task = self.task_of(data.facts) if not isinstance(data.train, Questions) else None
        if data.only_held_out and data.facts.get("finetuned_on") != (task and task.name):
            raise UsageError("These weights were finetuned on another kind of questions.")
        if task:
            terminal.say(
                f"The data is {task.name.upper()}, in {task.lang_seq_len} tokens a prompt."
            )
            if not data.only_held_out:
                terminal.say(
                    f"For its full size, +experiment=merlot_reserve_{task.name}_base and _large "
                    "also set the workers and the memory settings that it needs."
                )
            return task.prepare_data(data, backend)
        assert isinstance(data.train, Questions)
        tokenizer = tokenizer_for(self, data, data.train)
        facts = {**data.facts, "tokenizer": tokenizer.json}
        train = _Examples(self, data.train, facts)
        val = _Examples(self, data.val, facts) if isinstance(data.val, Questions) else None
        # Refuse an overlong question now, and not hours into the run.
        for split in filter(None, (train, val)):
            for number in range(len(split)):
                self._sequences(split.questions.question(number), [], 0, tokenizer)
        fingerprint = f"{stable_hash(data.fingerprint, tokenizer.json):016x}"
        return replace(data, train=train, val=val, fingerprint=fingerprint, facts=facts)

    def example(
        self,
        question: Question,
        segments: Sequence[Segment],
        facts: Facts,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        tokenizer, context = tokens.of_facts(facts, "The model"), []
        for number, segment in enumerate(segments):
            context += prompts.content(self, segment, number, facts["reads"], tokenizer)
        sequences = self._sequences(question, context, len(segments) - 1, tokenizer)
        sequences += [laid_out([], self.lang_seq_len)[:, :2]] * (facts["answers"] - len(sequences))
        video = prompts.sights_and_sounds(self, segments, facts["segments"], rng)
        return video | prompts.as_columns(sequences)

    def _sequences(
        self, question: Question, context: list[Piece], segment: int, tokenizer: tokens.Tokenizer
    ) -> list[np.ndarray]:
        sequences, subject = [], f"{question.origin}: the question with an answer"
        for answer in question.answers:
            ids = tokenizer.encode(" ".join(f"{question.question} {answer}".split()))
            prompt = Piece([*ids, tokens.MASK], CLIPS * segment)
            sequences.append(prompts.fitted(self, [*context, prompt], prompt, subject))
        return sequences

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        if "mask_at" in batch:  # A task's examples come ready.
            return batch
        return route_prompts(self, batch) | {"answer": batch["answer"]}

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        """Repeats a task's main metric as `accuracy`, which this model's experiments declare."""
        found = [metrics[each.headline] for each in TASKS.values() if each.headline in metrics]
        return metrics | {"accuracy": found[0]} if found else metrics

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        if task := self.task_of(facts):
            return task.outline(facts, draws)
        ids = np.zeros((1, facts["answers"], self.lang_seq_len), np.int32)
        batch = {"tokens": ids, "subsegment": ids, "answer": np.zeros(1, np.int32)}
        batch["present"] = np.ones((1, facts["segments"]), np.int32)
        return facts, self.prepare(batch | self.blank(facts["segments"]), draws, "train")

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        """Ranks the answers in files of questions. Video paths start from each file's folder."""
        if task := self.task_of(predictor.facts):
            task.predict(predictor, inputs, output)
            return
        reports.require_csv(output)
        asked = [(Path(f).parent, q) for f in inputs for q in read_questions(Path(f), False)]
        if not asked:
            raise UsageError(f"{inputs[0]} holds no question.")
        facts = {**predictor.facts, "answers": max(len(each.answers) for _, each in asked)}
        watch = functools.partial(
            reports.watched, facts=facts, most=facts["segments"], reads=facts["reads"]
        )
        rows = []
        for folder, each in asked:
            batch = stacked([self.example(each, watch(folder / each.video, each.start), facts)])
            logits = predictor.call("choose", route_prompts(self, batch))["logits"][0]
            ranking = reports.ranked(each.answers, logits[: len(each.answers)])
            rows += [[each.video, each.start, each.question, *row] for row in ranking]
        reports.write(predictor, output, ["video", "start", "question", "answer"], rows)


@dataclass(frozen=True)
class _Examples:
    definition: MultipleChoice
    questions: Questions
    facts: Facts

    def __len__(self) -> int:
        return len(self.questions)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        examples = []
        for number, rng in zip(indices, generators(draws), strict=True):
            asked = self.questions.question(number), self.questions.segments(number)
            jitter = rng if draws.stream == "train" else None
            examples.append(self.definition.example(*asked, self.facts, jitter))
        return stacked(examples) | self.questions.read(indices, draws)
