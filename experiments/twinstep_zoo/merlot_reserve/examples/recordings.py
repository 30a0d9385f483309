"""Reads the original's pretraining records as examples."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from twinstep import Batch, Data, Draws, UsageError, terminal
from twinstep.datasets import stable_hash
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.data.record import DamagedRecord, Record
from twinstep_zoo.merlot_reserve.data.recorded import Recording, Recordings
from twinstep_zoo.merlot_reserve.data.settings import PUBLISHED
from twinstep_zoo.merlot_reserve.examples import pretraining
from twinstep_zoo.merlot_reserve.examples.records import generators, stacked
from twinstep_zoo.merlot_reserve.settings import Pretraining

_MOST_EXPLAINED, _MOST_TRIED = 20, 32
_explained: set[str] = set()


@dataclass(frozen=True)
class RecordedExamples:
    """Makes one example of each record. A model of fewer segments gets a random run of them."""

    settings: Pretraining
    recordings: Recordings
    tokenizer: tokens.Tokenizer | None
    prose: bool

    def __len__(self) -> int:
        return len(self.recordings)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        s, examples, damaged = self.settings, [], np.zeros(len(indices), bool)
        records = zip(self.recordings.at(indices), generators(draws), strict=True)
        for row, (record, rng) in enumerate(records):
            try:
                examples.append(pretraining.example(s, self.material(record, rng), draws, rng))
            except DamagedRecord as error:
                if not self.recordings.skip_damaged:
                    raise error.refusal() from None
                _explain(error)
                grid, damaged[row] = pretraining.grid_at(s, draws), True
                examples.append(pretraining.blank_example(s, self.prose, grid))
        counts = {"weight": (~damaged).astype(np.float32), "damaged": damaged}
        return stacked(examples) | (counts if self.recordings.skip_damaged else {})

    def material(self, record: Record, rng: np.random.Generator) -> pretraining.Material:
        recording, count = Recording(record, self.settings.vocab_size), self.settings.num_segments
        if (spare := len(recording) - count) < 0:
            raise record.damaged(f"has {len(recording)} segments, not model.num_segments={count}")
        first, tokenizer = int(rng.integers(spare + 1)), self.tokenizer
        videos, fields = recording.videos()[first : first + count], recording.metadata(first)
        return pretraining.Material(
            moments=[recording.moment(first + number) for number in range(count)],
            seconds=PUBLISHED.seconds,
            videos=videos - videos[0],
            metadata=[
                (tokenizer.encode_word(f"{name}:") if tokenizer else []) + ids
                for name, ids in fields.items()
            ],
            prose=(lambda rng: recording.prose()) if self.prose else None,
            is_wordlike=tokenizer.is_wordlike if tokenizer else tokens.is_ordinary,
        )


def as_examples(s: Pretraining, data: Data) -> Data:
    """Returns the data with examples in the place of its records, and with their tokenizer."""
    assert isinstance(data.train, Recordings)
    tokenizer, prose = _tokenizer(s, data), data.facts["prose"]
    train = RecordedExamples(s, data.train, tokenizer, prose)
    val = replace(train, recordings=data.val) if isinstance(data.val, Recordings) else None
    _refuse_misfit(train or val or train)
    if s.num_segments < (stored := data.train.segments):
        terminal.say(
            f"Each reading of a record takes model.num_segments={s.num_segments} of its {stored} "
            "segments, from a random start."
        )
    return replace(
        data,
        train=train,
        val=val,
        fingerprint=f"{stable_hash(data.fingerprint, tokenizer and tokenizer.json):016x}",
        facts={**data.facts, **({"tokenizer": tokenizer.json} if tokenizer else {})},
    )


def _tokenizer(s: Pretraining, data: Data) -> tokens.Tokenizer | None:
    if "tokenizer" in data.facts:
        tokenizer = tokens.of_facts(data.facts, "The model")
    elif s.tokenizer:
        tokenizer = tokens.load(s.tokenizer, s.vocab_size)
    else:
        terminal.warn(
            "The records hold token ids, and their tokenizer is not named. So the metadata lacks "
            'words like "title:", hidden prose keeps its punctuation, and exports hold no '
            "tokenizer. To train as the original did, add model.tokenizer=lowercase_encoder.json."
        )
        return None
    if not tokenizer.is_released:
        terminal.warn(
            "The model's tokenizer is not the original's lowercase_encoder.json. Unless the "
            "records were written with it, their ids stand for other words than it gives them."
        )
    return tokenizer


def _refuse_misfit(examples: RecordedExamples) -> None:
    """Refuses a model that none of the first records fits, which would skip them all."""
    faults = []
    for record in examples.recordings.at(np.arange(min(len(examples), _MOST_TRIED))):
        try:
            material = examples.material(record, rng := np.random.default_rng(0))
            if material.prose:
                material.prose(rng)
            return
        except DamagedRecord as fault:
            faults.append(fault)
    if faults:
        raise UsageError(
            f"None of the first {len(faults)} record(s) fits the model. {faults[0]} The original's "
            "records need model.vocab_size=32768, and have 16 segments."
        )


def _explain(error: DamagedRecord) -> None:
    """Says why a record is skipped. A large dataset may have too many for all to be named."""
    if len(_explained) < _MOST_EXPLAINED and str(error) not in _explained:
        _explained.add(str(error))
        warnings.warn(f"{error} It is skipped, and counted as damaged.", stacklevel=1)
