"""Encodes every image and its mirror image once with a VAE, and caches the samples on disk."""

import functools
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from twinstep import Batch, Data, Draws, Source, UsageError, files
from twinstep.caching import Meter, cache_folder, own_share, short_hash
from twinstep_zoo.vae.source import read_weights, weights_file

if TYPE_CHECKING:
    from twinstep_zoo.mae_resnet.definition import MaeResNet

CHUNK = 1024
"""Sets how many examples a file holds. An interrupted build loses at most one file's work."""
_AT_ONCE = 16


def cached_latents(model: "MaeResNet", data: Data, backend: str) -> Data:
    if data.facts.get("augmented"):
        raise UsageError(
            "model.input=cached_latent stores centre crops, so random ones would be ignored. "
            "Add dataset.augment=false, or use model.input=online_latent."
        )
    with weights_file(model.vae).open("rb") as file:
        vae = hashlib.file_digest(file, "sha256").hexdigest()
    identity = short_hash([data.fingerprint, dict(data.facts), vae, model.latent_scale])
    encode = functools.cache(lambda: _sampler(model, backend))

    def split(name: str, source: Source) -> Latents:
        latents = Latents(
            cache_folder(model.latent_cache) / "latents" / identity / name, len(source)
        )
        _complete(latents, source, model, encode)
        return latents

    train = data.train if data.only_held_out else split("train", data.train)
    return replace(data, train=train, val=data.val and split("val", data.val))


@dataclass(frozen=True)
class Latents:
    """Reads one split's cached latents. Training picks the image or its mirror at random."""

    folder: Path
    size: int

    def __len__(self) -> int:
        return self.size

    def file(self, chunk: int) -> Path:
        return self.folder / f"{chunk}.npy"

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        rows = np.stack([np.load(self.file(i // CHUNK), "r")[i % CHUNK] for i in indices])
        batch = {name: rows[name].copy() for name in rows.dtype.names or ()}
        mirrored = draws.integers("mirror", 2) * (draws.stream == "train")
        return batch | {"latent": batch["latent"][np.arange(len(rows)), mirrored]}


def _sampler(model: "MaeResNet", backend: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    if backend == "jax":
        from twinstep_zoo.vae.flax_twin import sampler
    else:
        from twinstep_zoo.vae.torch_twin import sampler
    assert model.vae_shape
    return sampler(model.vae_shape, read_weights(model.vae))


def _complete(
    latents: Latents, source: Source, model: "MaeResNet", encode: Callable[[], Any]
) -> None:
    """Encodes and writes the files that the cache still lacks."""

    def is_done(chunk: int) -> bool:
        return latents.file(chunk).exists()

    if all(map(is_done, every := range(-(-len(source) // CHUNK)))):
        return
    latents.folder.mkdir(parents=True, exist_ok=True)
    meter = Meter(f"Encoding into {latents.folder}", "images")
    with own_share(latents.folder, every, is_done) as chunks, meter:
        meter.total = len(chunks)
        for chunk in chunks:
            indices, parts = np.arange(chunk * CHUNK, min(len(source), (chunk + 1) * CHUNK)), []
            for first in range(0, len(indices), _AT_ONCE):
                parts.append(_encoded(source, indices[first : first + _AT_ONCE], model, encode()))
                meter.tick(len(parts[-1]))
            partial = latents.folder / f".{secrets.token_hex(4)}.npy"
            np.save(partial, np.concatenate(parts))
            files.sync(partial)
            partial.replace(latents.file(chunk))
            meter.done += 1


def _encoded(source: Source, indices: np.ndarray, model: "MaeResNet", encode: Any) -> np.ndarray:
    """Returns a record for each example, with both latents and the source's other columns."""
    shape = model.vae_shape
    assert shape
    draws = Draws(0, "latent cache", 0, indices)
    columns = source.read(indices, draws)
    image = columns.pop("image").astype(np.float32) / 127.5 - 1
    noise = draws.normal(
        "noise", 2, *(n // shape.stride for n in image.shape[1:3]), shape.latent_channels
    )
    samples = [encode(image, noise[:, 0]), encode(image[:, :, ::-1].copy(), noise[:, 1])]
    columns["latent"] = model.latent_scale * np.stack(samples, axis=1)
    records = np.empty(len(indices), [(n, a.dtype, a.shape[1:]) for n, a in columns.items()])
    for name, column in columns.items():
        records[name] = column
    return records
