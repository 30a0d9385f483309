"""Draws the VAE's samples of pictures and their mirror images, for either kind of cache."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from twinstep import Batch, Data, Draws, Source
from twinstep.caching import short_hash
from twinstep_zoo.vae.source import read_weights, weights_file

if TYPE_CHECKING:
    from twinstep_zoo.mae_resnet.definition import MaeResNet

CHUNK = 1024
"""Sets how many examples are one share of the work, which may be split over tasks."""
AT_ONCE = 16


@dataclass(frozen=True)
class Encoder:
    """Encodes on one device. The VAE is built only if something is left to encode."""

    model: "MaeResNet"
    backend: str

    def identity(self, data: Data) -> str:
        """Returns a hash of everything that the latents of `data` depend on."""
        with weights_file(self.model.vae).open("rb") as file:
            vae = hashlib.file_digest(file, "sha256").hexdigest()
        return short_hash([data.fingerprint, dict(data.facts), vae, self.model.latent_scale])

    def encoded(self, source: Source, indices: np.ndarray) -> Batch:
        """Returns the examples with both samples as `latent`, in the place of `image`."""
        draws = Draws(0, "latent cache", 0, indices)
        columns = source.read(indices, draws)
        image = columns.pop("image").astype(np.float32) / 127.5 - 1
        noise = draws.normal("noise", 2, *self.model.latent_shape(image.shape[1:3]))
        views = image, image[:, :, ::-1].copy()
        samples = [self._sample(view, noise[:, at]) for at, view in enumerate(views)]
        return columns | {"latent": self.model.latent_scale * np.stack(samples, axis=1)}

    @functools.cached_property
    def _sample(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        if self.backend == "jax":
            from twinstep_zoo.vae.flax_twin import sampler
        else:
            from twinstep_zoo.vae.torch_twin import sampler
        assert self.model.vae_shape
        return sampler(self.model.vae_shape, read_weights(self.model.vae))


def chunks_of(source: Source) -> list[range]:
    return [range(first, min(len(source), first + CHUNK)) for first in range(0, len(source), CHUNK)]
