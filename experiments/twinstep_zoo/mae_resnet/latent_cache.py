"""Encodes every image and its mirror image once with a VAE, and caches the samples on disk."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinstep import Batch, Data, Draws, Source, UsageError, files
from twinstep.caching import Meter, cache_folder, own_share
from twinstep_zoo.mae_resnet.encoding import AT_ONCE, CHUNK, Encoder, chunks_of
from twinstep_zoo.mae_resnet.latent_files import one_of_each
from twinstep_zoo.mae_resnet.latent_writing import written_latents

if TYPE_CHECKING:
    from twinstep_zoo.mae_resnet.definition import MaeResNet


def cached_latents(model: "MaeResNet", data: Data, backend: str) -> Data:
    if "latent_shape" in data.facts and _has_latents(data):
        if model.write_latents and not data.only_held_out:
            raise UsageError("model.write_latents needs pictures, and the data is latents already.")
        return data
    if data.facts.get("augmented"):
        raise UsageError(
            "model.input=cached_latent stores centre crops, so random ones would be ignored. "
            "Add dataset.augment=false, or use model.input=online_latent."
        )
    encoder = Encoder(model, backend)
    # Any split may be evaluated in the place of `val`, and must not be written under that name.
    if model.write_latents and not data.only_held_out:
        return written_latents(Path(model.write_latents), data, encoder)
    folder = cache_folder(model.latent_cache) / "latents" / encoder.identity(data)

    def split(name: str, source: Source) -> Latents:
        _complete(latents := Latents(folder / name, len(source)), source, encoder)
        return latents

    train = data.train if data.only_held_out else split("train", data.train)
    return replace(data, train=train, val=data.val and split("val", data.val))


def _has_latents(data: Data) -> bool:
    """Reads an example, since in `eval` the facts of the training data are among the data's."""
    source, first = data.val or data.train, np.arange(1)
    return "latent" in source.read(first, Draws(0, "sample", 0, first))


@dataclass(frozen=True)
class Latents:
    """Reads one split's cached latents, which lie in one NumPy file for each chunk."""

    folder: Path
    size: int

    def __len__(self) -> int:
        return self.size

    def file(self, row: int) -> Path:
        return self.folder / f"{row // CHUNK}.npy"

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        rows = np.stack([np.load(self.file(i), "r")[i % CHUNK] for i in indices])
        batch = {name: rows[name].copy() for name in rows.dtype.names or ()}
        return batch | {"latent": one_of_each(batch["latent"], draws)}


def _complete(latents: Latents, source: Source, encoder: Encoder) -> None:
    """Encodes and writes the files that the cache still lacks."""

    def is_done(chunk: range) -> bool:
        return latents.file(chunk.start).exists()

    if all(map(is_done, every := chunks_of(source))):
        return
    latents.folder.mkdir(parents=True, exist_ok=True)
    meter = Meter(f"Encoding into {latents.folder}", "images")
    with own_share(latents.folder, every, is_done) as chunks, meter:
        meter.total = len(chunks)
        for chunk in chunks:
            parts = []
            for first in range(0, len(chunk), AT_ONCE):
                indices = np.array(chunk[first : first + AT_ONCE])
                parts.append(_as_records(encoder.encoded(source, indices)))
                meter.tick(len(indices))
            with files.replacing(latents.file(chunk.start)) as partial, partial.open("wb") as file:
                np.save(file, np.concatenate(parts))
            meter.done += 1


def _as_records(columns: Batch) -> np.ndarray:
    kinds = [(name, each.dtype, each.shape[1:]) for name, each in columns.items()]
    records = np.empty(len(columns["latent"]), kinds)
    for name, column in columns.items():
        records[name] = column
    return records
