"""Caches a text encoder's features on disk, one file a caption. Any rank or worker may add one."""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Data, Source, UsageError, terminal
from twinstep.caching import Meter, own_share
from twinstep_zoo.infinity.captions import captions_of as captions_of  # A release had it here.
from twinstep_zoo.infinity.captions import every_caption
from twinstep_zoo.infinity.text import AUTO
from twinstep_zoo.infinity.text.t5 import T5, EncodeAll

IN_STEP = "model.text_cache=false model.text_device=auto"
_AT_ONCE = 256
_FEW_CHUNKS = 4
"""Sets how many chunks are soon encoded in any way."""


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
        if (device := self.encoder.device) != AUTO and len(chunks) > _FEW_CHUNKS:
            terminal.warn(
                f"With model.text_device={device}, captions are encoded one at a time, WHICH IS "
                "SLOW. For batches, on a GPU if there is one, add model.text_device=auto."
            )
        meter = Meter(f"Encoding captions into {self.folder}", "captions")
        with self.encoder.in_bulk() as encode_all, meter:
            meter.total = len(chunks)
            for mark, (source, first) in chunks.items():
                indices = np.arange(first, min(first + _AT_ONCE, len(source)))
                size = self._add(every_caption(source, indices), encode_all, meter)
                mark.touch()
                if not meter.done:
                    self._warn_of_space(size * (len(chunks) - 1))
                meter.done += 1

    def _add(self, captions: Sequence[str], encode_all: EncodeAll, meter: Meter) -> int:
        """Stores the features that are missing, and returns their bytes."""
        size = 0
        for caption, features in encode_all([c for c in captions if not self._path(c).exists()]):
            self._store(caption, features)
            size += features.nbytes
            meter.tick()
        return size

    def _warn_of_space(self, needed: int) -> None:
        # This is no refusal, since captions that repeat need less than the estimate.
        if needed > (free := shutil.disk_usage(self.folder).free):
            terminal.warn(
                f"THE DISK MAY FILL UP: at this rate the captions need {needed / 1e9:,.1f} GB "
                f"more in {self.folder}, which has {free / 1e9:,.1f} GB. Name another folder with "
                f"model.text_cache_dir=…, or encode inside the step with {IN_STEP}."
            )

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
