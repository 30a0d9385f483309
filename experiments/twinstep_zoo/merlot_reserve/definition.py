"""Defines pretraining: the data and draws that both twins share, `predict` and `convert`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from twinstep import (
    Batch,
    Converted,
    Data,
    Draws,
    Evaluator,
    Facts,
    Predictor,
    UsageError,
    terminal,
)
from twinstep.datasets import stable_hash
from twinstep.settings import OPERATIONAL
from twinstep_zoo.merlot_reserve import embeddings, released, zero_shot
from twinstep_zoo.merlot_reserve.data.recorded import Recordings
from twinstep_zoo.merlot_reserve.data.videos import Segments
from twinstep_zoo.merlot_reserve.examples.pretraining import blank_example
from twinstep_zoo.merlot_reserve.examples.recordings import as_examples
from twinstep_zoo.merlot_reserve.examples.records import Records, stacked
from twinstep_zoo.merlot_reserve.examples.routing import route
from twinstep_zoo.merlot_reserve.examples.vocabulary import tokenizer_for
from twinstep_zoo.merlot_reserve.retrieval import SILENCED, retrieval
from twinstep_zoo.merlot_reserve.settings import SPAN_STREAMS, Pretraining


@dataclass(frozen=True, kw_only=True)
class MerlotReserve(Pretraining):
    ask: Annotated[zero_shot.Ask, OPERATIONAL] = field(default_factory=zero_shot.Ask)
    """Controls the prompt that `predict` uses for zero-shot labels and for embeddings."""

    spans_batch: ClassVar[str | None] = "shrinks the set of negatives"

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.merlot_reserve.flax_twin import Reserve

        return Reserve(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.merlot_reserve.torch_twin import Reserve

        return Reserve(self)

    def check(self, facts: Facts) -> None:
        super().check(facts)
        if "prose" not in facts:
            raise UsageError("Pretraining needs subtitled videos, such as dataset=videos.")
        if facts["prose"] and not self.text_span_budget:
            raise UsageError(
                "The data's prose has no effect with model.text_span_budget=0. Leave dataset.prose "
                "out, or for records add dataset.random_text=false."
            )

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if isinstance(data.train, Recordings):
            return as_examples(self, data)
        assert isinstance(data.train, Segments)
        if len(data.train) < self.num_segments and not data.only_held_out:
            raise UsageError(
                f"There is no training example: the training videos have {len(data.train)} "
                f"segment(s), and an example takes model.num_segments={self.num_segments}. Add "
                "videos, or lower that or dataset.segment_seconds."
            )
        tokenizer, seconds = tokenizer_for(self, data, data.train), data.facts["segment_seconds"]
        val = None
        if isinstance(data.val, Segments) and not (
            val := Records(self, data.val, tokenizer, seconds)
        ):
            terminal.warn(
                f"There is no validation: the held-out videos have {len(data.val)} segments, and "
                f"an example takes model.num_segments={self.num_segments}."
            )
        elif val and (left := len(data.val or ()) % self.num_segments):
            terminal.say(f"{left} held-out segment(s) are skipped, as they fill no example.")
        if not data.only_held_out and (left := len(data.train) % self.num_segments):
            terminal.say(f"{left} training segment(s) are skipped, as they fill no example.")
        return replace(
            data,
            train=Records(self, data.train, tokenizer, seconds),
            val=val or None,
            fingerprint=f"{stable_hash(data.fingerprint, tokenizer.json):016x}",
            facts={**data.facts, "tokenizer": tokenizer.json},
        )

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Draws the attention splits and the span selection, and turns pointers into indices."""
        n, groups = self.group_segments, self.num_segment_groups
        drawn = {"draw/span_uniform": draws.uniform("spans", batch["text_spans"].shape[1])}
        for name in SPAN_STREAMS[:2]:
            place = 1 + draws.integers(f"{name} split", max(1, n - 1), groups)
            is_split = draws.uniform(f"{name} is split", groups) < self.split_prob
            drawn[f"draw/split_{name}"] = np.where(is_split, place, n)
        if mode == SILENCED:
            drawn["audio_clips"] = batch["audio_clips"].copy()
            drawn["audio_clips"][..., :-1] = 0  # The last feature is the speed, which stays.
        kept = {name: batch[name] for name in ("weight", "damaged") if name in batch}
        return route(self, batch | drawn) | kept

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        batch = stacked([blank_example(self, facts["prose"], self.output_grid)])
        return facts, self.prepare(batch, draws, "train")

    def evaluators(self) -> list[Evaluator]:
        return [retrieval]

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        jobs = {".csv": zero_shot.predict, ".npz": embeddings.predict}
        if not (job := jobs.get(output.suffix.lower())):
            raise UsageError(
                f"-o {output.name} should end in .csv, for labels' scores, or in .npz, for "
                "embeddings."
            )
        job(self, self.ask, predictor, inputs, output)

    @classmethod
    def convert(cls, file: Path) -> Converted:
        return released.convert(cls, file)

    @classmethod
    def convert_given(cls, file: Path, settings: Mapping[str, Any]) -> Converted:
        converted = cls.convert(file)
        if "output_grid" not in settings:
            released.say_assumed_grid(converted.definition)
        return converted
