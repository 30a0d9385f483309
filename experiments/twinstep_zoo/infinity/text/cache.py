"""Caches a text encoder's features on disk, one file a caption. Any rank or worker may add one."""

import contextlib
import hashlib
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Data, Draws, Source, UsageError
from twinstep.caching import Meter, locked
from twinstep.datasets import decode_captions
from twinstep.images import ImageSource
from twinstep_zoo.infinity.text import Encoder

_AT_ONCE = 256


@dataclass(frozen=True)
class Cached:
    encoder: Encoder
    folder: Path

    def encode(self, caption: str) -> np.ndarray:
        name = hashlib.sha256(caption.encode()).hexdigest()[:32]
        path = self.folder / name[:2] / f"{name}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):  # It is absent or truncated.
            return np.asarray(np.load(path))
        features, partial = (
            self.encoder.encode(caption),
            self.folder / f".{secrets.token_hex(8)}.npy",
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(partial, features)
            partial.replace(path)
        except OSError as error:
            raise self._unwritable(error) from None
        return features

    def count(self, caption: str) -> int:
        return self.encoder.count(caption)

    def fill(self, data: Data) -> None:
        """Encodes one caption of every example, so that later runs need not load the encoder."""
        sources = [data.val] if data.only_held_out else [data.train, data.val]
        name = data.fingerprint + "-held-out" * data.only_held_out
        if (done := self.folder / f"{name}.done").exists():
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder):
                if not done.exists():
                    self._encode_all([each for each in sources if each])
                    done.touch()
        except OSError as error:
            raise self._unwritable(error) from None

    def _encode_all(self, sources: list[Source]) -> None:
        with Meter(f"Encoding captions into {self.folder}", "captions") as meter:
            meter.total = sum(map(len, sources))
            for source in sources:
                for first in range(0, len(source), _AT_ONCE):
                    indices = np.arange(first, min(first + _AT_ONCE, len(source)))
                    for caption in captions_of(source, indices, Draws(0, "eval", 0, indices)):
                        self.encode(caption)
                        meter.done += 1
                        meter.tick()

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Text features cannot be written to {self.folder}: {error.strerror}. Name another "
            "folder with model.text_cache_dir=…, or add model.text_cache=false."
        )


def captions_of(source: Source, indices: np.ndarray, draws: Draws) -> list[str]:
    if isinstance(source, ImageSource):
        return source.captions(indices, draws)
    return decode_captions(source.read(indices, draws)["caption"])
