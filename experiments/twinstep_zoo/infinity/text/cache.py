"""Caches a text encoder's features on disk, one file a caption. Any rank or worker may add one."""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Data, Source, UsageError
from twinstep.caching import Meter, own_share
from twinstep_zoo.infinity.captions import every_caption
from twinstep_zoo.infinity.text.t5 import T5, EncodeAll

_AT_ONCE = 256


@dataclass(frozen=True)
class Cached:
    encoder: T5
    folder: Path

    def encode(self, caption: str) -> np.ndarray:
        with contextlib.suppress(OSError, ValueError, EOFError):  # It is absent or truncated.
            return np.asarray(np.load(self._path(caption)))
        self._store(caption, features := self.encoder.encode(caption))
        return features

    def count(self, caption: str) -> int:
        return self.encoder.count(caption)

    def fill(self, data: Data) -> None:
        """Encodes every caption that an example can have, so that runs never load the encoder."""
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
                if missing:
                    self._encode_chunks({marks / each: chunks[each] for each in missing})
            done.touch()
            shutil.rmtree(marks, ignore_errors=True)
        except OSError as error:
            if not done.exists():  # Otherwise another process finished, and removed the marks.
                raise self._unwritable(error) from None

    def _encode_chunks(self, chunks: dict[Path, tuple[Source, int]]) -> None:
        """Encodes each chunk's captions, and then makes the file that marks it as done."""
        meter = Meter(f"Encoding captions into {self.folder}", "captions")
        with self.encoder.in_bulk() as encode_all, meter:
            meter.total = len(chunks)
            for mark, (source, first) in chunks.items():
                indices = np.arange(first, min(first + _AT_ONCE, len(source)))
                self._add(every_caption(source, indices), encode_all, meter)
                mark.touch()
                meter.done += 1

    def _add(self, captions: Sequence[str], encode_all: EncodeAll, meter: Meter) -> None:
        for caption, features in encode_all([c for c in captions if not self._path(c).exists()]):
            self._store(caption, features)
            meter.tick()

    def _path(self, caption: str) -> Path:
        name = hashlib.sha256(caption.encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name}.npy"

    def _store(self, caption: str, features: np.ndarray) -> None:
        path, partial = self._path(caption), self.folder / f".{secrets.token_hex(8)}.npy"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(partial, features)
            partial.replace(path)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Text features cannot be written to {self.folder}: {error.strerror}. Name another "
            "folder with model.text_cache_dir=…, or add model.text_cache=false."
        )
