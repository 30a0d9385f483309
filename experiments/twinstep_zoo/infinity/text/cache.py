"""Caches a text encoder's features on disk, one file a caption. Any rank or worker may add one."""

import contextlib
import hashlib
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Data, Draws, Source, UsageError
from twinstep.caching import Meter, own_share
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
        chunks = {
            f"{number}-{first}": (source, first)
            for number, source in enumerate(filter(None, sources))
            for first in range(0, len(source), _AT_ONCE)
        }
        marks = self.folder / f"{name}.parts"

        def is_done(chunk: str) -> bool:
            return (marks / chunk).exists() or done.exists()

        try:
            marks.mkdir(parents=True, exist_ok=True)
            with own_share(marks, list(chunks), is_done) as missing:
                self._encode_all({marks / each: chunks[each] for each in missing})
            done.touch()
            shutil.rmtree(marks, ignore_errors=True)
        except OSError as error:
            if not done.exists():  # Otherwise another process finished, and removed the marks.
                raise self._unwritable(error) from None

    def _encode_all(self, chunks: dict[Path, tuple[Source, int]]) -> None:
        """Encodes each chunk's captions, and then makes the file that marks it as done."""
        with Meter(f"Encoding captions into {self.folder}", "captions") as meter:
            meter.total = len(chunks)
            for mark, (source, first) in chunks.items():
                indices = np.arange(first, min(first + _AT_ONCE, len(source)))
                for caption in captions_of(source, indices, Draws(0, "eval", 0, indices)):
                    self.encode(caption)
                    meter.tick()
                mark.touch()
                meter.done += 1

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Text features cannot be written to {self.folder}: {error.strerror}. Name another "
            "folder with model.text_cache_dir=…, or add model.text_cache=false."
        )


def captions_of(source: Source, indices: np.ndarray, draws: Draws) -> list[str]:
    if isinstance(source, ImageSource):
        return source.captions(indices, draws)
    return decode_captions(source.read(indices, draws)["caption"])
