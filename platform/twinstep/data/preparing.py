"""Has a model's `prepare_data` work on any data: with random access, streamed, or a mixture."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinstep.contracts.data import Data, Source
from twinstep.contracts.draws import Draws, stable_hash
from twinstep.data.mixture.order import Mixing
from twinstep.data.mixture.source import Mixed, naming, shared_facts
from twinstep.errors import RunError, UsageError

Prepare = Callable[[Data], Data]


def prepared(data: Data, prepare: Prepare) -> Data:
    if isinstance(data.stream, Mixing):
        return _of_mixture(data, data.stream, prepare)
    found = prepare(data)
    if data.stream and not data.only_held_out and found.train is not data.train:
        _check_passes_keys_on(data, found.train)
    return replace(found, stream=data.stream)


def _check_passes_keys_on(data: Data, train: Source) -> None:
    """Refuses a source that treats a stream's keys as numbers, as a cache of all examples does."""
    assert data.stream
    row = np.arange(1)
    with contextlib.closing(data.stream.reading(row, 1, 0, None)) as reading:
        keys = reading.take(0, "", row == 0)
    try:
        train.read(keys, Draws(0, "train", 0, row))
    except (UsageError, RunError):
        raise
    except Exception as error:  # NumPy refuses such indices in many ways.
        raise UsageError(
            f"The model's prepare_data wraps the data in {type(train).__name__}, which needs "
            f"random access, but the data is {data.stream.description}. Add dataset.stream=false "
            f"to index the shards. It failed with {type(error).__name__}: {str(error)[:200]}"
        ) from None


def _of_mixture(data: Data, mixing: Mixing, prepare: Prepare) -> Data:
    """Prepares each source as if it were alone, with the facts that the earlier ones settled."""
    trains = mixing.mixed.sources
    first = next(iter(trains.values()))
    if data.only_held_out and not isinstance(data.val, Mixed):
        return prepare(replace(data, train=first, stream=None))
    vals = data.val.sources if isinstance(data.val, Mixed) else {}
    found: dict[str, Data] = {}
    facts, parts = data.facts, dict(data.parts)
    for name in vals if data.only_held_out else trains:
        alone = Data(
            train=trains.get(name, first),
            val=vals.get(name),
            fingerprint=f"{stable_hash(data.fingerprint, name):016x}",
            facts=facts,
            only_held_out=data.only_held_out,
            stream=mixing.streams.get(name),
        )
        with naming(name):
            found[name] = prepared(alone, prepare)
        facts = shared_facts({name: each.facts for name, each in found.items()})
        parts |= found[name].parts
    train = Mixed({name: each.train for name, each in found.items()})
    val = Mixed({name: each.val for name, each in found.items() if each.val})
    for before, after in [(data.val, val)] + [(mixing.mixed, train)] * (not data.only_held_out):
        if isinstance(before, Mixed) and before.collation and not after.collation:
            raise UsageError(
                "The model's prepare_data wraps each source, so their collate_fn cannot be called "
                "on a whole batch. Move its work to the dataset."
            )
    _ = (val if data.only_held_out else train).optional_columns  # A misfit shows now.
    return replace(
        data,
        train=train,
        val=val or None,
        fingerprint=f"{stable_hash(*(each.fingerprint for each in found.values())):016x}",
        facts=facts,
        parts=parts,
        stream=None if data.only_held_out else replace(mixing, mixed=train),
    )
