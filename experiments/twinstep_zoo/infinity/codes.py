"""Caches the tokenizer's codes, so that training neither decodes pictures nor runs the encoder.

A code is kept as the encoder gives it, before quantisation. Bits would not do: self-correction
flips some, and computes the later scales anew from what the flips leave unexplained.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from twinstep import Batch, Data, Draws, UsageError, files, terminal
from twinstep.caching import Meter, cache_folder, own_share
from twinstep.datasets import encode_captions, fingerprint, stable_hash
from twinstep.images import ImageSource
from twinstep.weights import Tensors
from twinstep_zoo.infinity.scales import Grid
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.tokenizer.released import TOKENIZER
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.infinity.weights import trained_tokenizer

Encode = Callable[[np.ndarray], np.ndarray]

CHUNK = 256
"""Sets how many codes a file holds. An interrupted build loses at most one file's work."""
_PIXELS_AT_ONCE, _MOST_AT_ONCE = 2**20, 16
_KEY = "model.code_cache"


@dataclass(frozen=True, kw_only=True)
class Coded(ImageSource):
    """Reads the same examples in the same order, with the column `code` in place of `image`."""

    folder: Path

    def file(self, bucket: int, chunk: int) -> Path:
        return self.folder / f"{bucket}-{chunk}.npy"

    @functools.cached_property
    def members(self) -> dict[int, np.ndarray]:
        assert self.buckets
        return {int(self.buckets.of[each[0]]): each for each in self.buckets.members}

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        assert self.buckets and self.caption_bytes
        (bucket,) = np.unique(self.buckets.of[indices]).tolist()
        places = np.searchsorted(self.members[bucket], indices).tolist()
        rows = np.stack([_row(self.file(bucket, n // CHUNK), n % CHUNK) for n in places])
        captions = self.captions(indices, draws)
        damaged = rows["damaged"] | np.array([not each for each in captions])
        if damaged.any() and not self.skip_damaged:
            super().read(indices, draws)  # This names the example and its fault.
            raise UsageError(f"{self.folder} lacks a picture that was damaged. Delete that folder.")
        batch = {
            "code": rows["code"].copy(),
            "label": rows["label"].copy(),
            "caption": encode_captions(captions, self.caption_bytes),
        }
        skipped = {"weight": (~damaged).astype(np.float32), "damaged": damaged}
        return batch | skipped if self.skip_damaged else batch


def _row(file: Path, number: int) -> np.ndarray:
    try:
        return np.array(np.load(file, "r")[number])
    except (OSError, ValueError, EOFError, IndexError) as error:
        raise UsageError(
            f"The cached codes in {file} cannot be read ({error}). Delete that file, and repeat "
            "the command."
        ) from None


def with_cached_codes(model: Settings, data: Data, backend: str) -> Data:
    """Replaces the training pictures by their codes, and first encodes those that are missing.

    Evaluation keeps its pictures, so it needs neither the cache nor `tokenizer_from`.
    """
    source, prefix = _cacheable(model, data), f"{TOKENIZER}.encoder."
    assert model.tokenizer_from
    weights = {
        name.removeprefix(prefix): each
        for name, each in trained_tokenizer(model.tokenizer_from, model.tokenizer).items()
        if name.startswith(prefix)
    }
    tokenizer = _digest(weights)
    rows = source.split.rows
    pictures = data.fingerprint, source.target, source.sizes, rows is None or fingerprint(rows)
    identity = stable_hash(*pictures, tokenizer, model.tokenizer, backend)
    folder = cache_folder(model.code_cache_dir) / "codes" / f"{identity:016x}"
    coded = Coded(**{f.name: getattr(source, f.name) for f in fields(ImageSource)}, folder=folder)
    try:
        _complete(coded, source, model.tokenizer, weights, backend)
    except OSError as error:
        raise UsageError(
            f"Codes cannot be written to {folder}: {error.strerror}. Name another folder with "
            f"{_KEY}_dir=…, or add {_KEY}=false."
        ) from None
    # A run keeps the tokenizer of its first step, so it must not continue on another's codes.
    parts = {**data.parts, "the tokenizer of the cached codes": tokenizer}
    return replace(data, train=coded, parts=parts)


def _cacheable(model: Settings, data: Data) -> ImageSource:
    source = data.train
    if data.stream or not isinstance(source, ImageSource):
        raise UsageError(
            f"{_KEY}=true needs a dataset of pictures with an index, which streamed shards and "
            f"datasets of your own lack. Add {_KEY}=false, or for shards dataset.stream=false."
        )
    if source.augmentation:
        raise UsageError(
            f"{_KEY}=true stores centre crops, so random ones would be ignored. Add "
            f"dataset.augment=false, or {_KEY}=false."
        )
    if not model.tokenizer_from:
        raise UsageError(
            f"{_KEY}=true needs model.tokenizer_from=…, which may name the same run or export as "
            "init_from."
        )
    return source


def _digest(weights: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].read().astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def _complete(
    coded: Coded, source: ImageSource, shape: TokenizerShape, weights: Tensors, backend: str
) -> None:
    def is_done(chunk: tuple[int, int]) -> bool:
        return coded.file(*chunk).exists()

    members = coded.members
    every = [(bucket, n) for bucket, each in members.items() for n in range(-(-len(each) // CHUNK))]
    if all(map(is_done, every)):
        return
    coded.folder.mkdir(parents=True, exist_ok=True)
    with own_share(coded.folder, every, is_done) as chunks:
        if not chunks:
            return
        pixels = sum(len(each) * math.prod(source.sizes[b]) for b, each in members.items())
        size = 4 * shape.bits * pixels / shape.stride**2
        terminal.say(f"The codes of {len(source):,} pictures take {size / 2**20:,.1f} MiB.")
        encode = _encoder(shape, weights, backend)
        # Captions are drawn anew in each step, so a damaged one must not mark its picture.
        pictures = replace(source, caption_bytes=None)
        with Meter(f"Encoding into {coded.folder}", "pictures") as meter:
            meter.total = len(chunks)
            for bucket, n in chunks:
                indices = members[bucket][n * CHUNK : (n + 1) * CHUNK]
                records = _encoded(pictures, indices, source.sizes[bucket], encode, meter)
                with files.replacing(coded.file(bucket, n)) as partial, partial.open("wb") as file:
                    np.save(file, records)
                meter.done += 1


def _encoder(shape: TokenizerShape, weights: Tensors, backend: str) -> Encode:
    if backend == "jax":
        from twinstep_zoo.infinity.tokenizer.flax_autoencoder import encoding
    else:
        from twinstep_zoo.infinity.tokenizer.torch_autoencoder import encoding
    return encoding(shape, weights)


def _encoded(
    source: ImageSource, indices: np.ndarray, size: Grid, encode: Encode, meter: Meter
) -> np.ndarray:
    """Returns a record for each picture, with its code, its label and whether it is damaged."""
    at_once, parts = min(_MOST_AT_ONCE, max(1, _PIXELS_AT_ONCE // math.prod(size))), []
    for own in np.split(indices, range(at_once, len(indices), at_once)):
        batch = source.read(own, Draws(0, "eval", 0, own))
        # Every batch has the same shape, so that a code never depends on its neighbours.
        codes = encode(batch["image"][np.arange(at_once) % len(own)])[: len(own)]
        kinds = [("code", np.float32, codes.shape[1:]), ("label", np.int32), ("damaged", bool)]
        parts.append(part := np.empty(len(own), kinds))
        part["code"], part["label"], part["damaged"] = (
            codes,
            batch["label"],
            batch.get("damaged", 0),
        )
        meter.tick(len(own))
    return np.concatenate(parts)
