"""Runs a T5's encoder on the host through `transformers`, with weights from a hub or a folder."""

import contextlib
import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep.datasets import stable_hash
from twinstep.errors import import_extra
from twinstep.weights import HUB, download
from twinstep_zoo.infinity.text import AUTO

EncodeAll = Callable[[Sequence[str]], Iterator[tuple[str, np.ndarray]]]
"""Describes a function that yields each of some captions with its features, in any order."""

WIDTHS = {
    f"google/flan-t5-{size}": width
    for size, width in {"small": 512, "base": 768, "large": 1024, "xl": 2048, "xxl": 4096}.items()
}
"""Lists the known encoders' widths, so that building or counting a model downloads nothing."""
KEY, _CONFIG = "model.text_encoder", "config.json"
_FILES = ("*.json", "spiece.model", "*.safetensors")
_LENGTH_STEP, _BATCH_TOKENS = 8, {"cpu": 256, "cuda": 2048}
_IN_USE = threading.Lock()  # Training and evaluation each have a loader thread.


def width_of(name: str) -> int:
    if name in WIDTHS:
        return WIDTHS[name]
    path = folder_of(name, (_CONFIG,)) / _CONFIG
    try:
        return int(json.loads(path.read_text("utf-8-sig"))["d_model"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{KEY}={name} is no T5: it needs a {_CONFIG} with d_model.") from None


def config_of(name: str) -> Any:
    width_of(name)
    return _load("T5Config", name)


@dataclass(frozen=True)
class Tokens:
    """Only splits captions into tokens, for a twin that runs the encoder itself."""

    name: str
    length: int

    def encode(self, caption: str) -> np.ndarray:
        with _IN_USE:
            tokens = _tokenizer(self.name)(caption, truncation=True, max_length=self.length)
        return np.array(tokens.input_ids, np.int32)

    def count(self, caption: str) -> int:
        with _IN_USE:
            return len(_tokenizer(self.name)(caption, verbose=False).input_ids)


@dataclass(frozen=True)
class T5:
    """Encodes captions on the host, so that their features never depend on one another.

    On a named device each caption goes alone. With `auto` they go in batches, whose shape follows
    from a caption's own length: kernels round differently for other shapes.
    """

    name: str
    length: int
    device: str = "cpu"

    def encode(self, caption: str) -> np.ndarray:
        # Loader workers call this, and must leave the GPUs to the ranks.
        device = "cpu" if self.device == AUTO else self.device
        return next(self._encode_all(device, [caption]))[1]

    def count(self, caption: str) -> int:
        return Tokens(self.name, self.length).count(caption)

    @contextlib.contextmanager
    def in_bulk(self) -> Iterator[EncodeAll]:
        """Gives a function for many captions. With `auto` it borrows a GPU, if there is one."""
        import torch

        borrows = self.device == AUTO and torch.cuda.is_available()
        device = "cuda" if borrows else "cpu" if self.device == AUTO else self.device
        try:
            yield functools.partial(self._encode_all, device)
        finally:
            if borrows:
                _model.cache_clear()
                torch.cuda.empty_cache()

    def _encode_all(self, device: str, captions: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        tokens = {each: Tokens(self.name, self.length).encode(each) for each in captions}
        groups: dict[tuple[int, int], list[str]] = defaultdict(list)
        for caption, ids in tokens.items():
            groups[self._batch_shape(len(ids), device)].append(caption)
        for shape, group in groups.items():
            for first in range(0, len(group), shape[0]):
                own = group[first : first + shape[0]]
                features = self._run([tokens[each] for each in own], shape, device)
                yield from zip(own, features, strict=True)

    def _batch_shape(self, tokens: int, device: str) -> tuple[int, int]:
        if self.device != AUTO:
            return 1, tokens
        # Every row gets padding, since transformers takes another kernel for a batch without any.
        length = (tokens // _LENGTH_STEP + 1) * _LENGTH_STEP
        return max(1, _BATCH_TOKENS[device] // length), length

    def _run(
        self, tokens: Sequence[np.ndarray], shape: tuple[int, int], device: str
    ) -> list[np.ndarray]:
        ids, lengths = np.zeros(shape, np.int64), np.ones(shape[0], np.int64)
        for row, own in enumerate(tokens):
            ids[row, : len(own)], lengths[row] = own, len(own)
        with _IN_USE:
            torch, model = _model(self.name, device)
            real = torch.tensor(np.arange(shape[1]) < lengths[:, None], device=device)
            with torch.no_grad():
                hidden = model(
                    torch.tensor(ids, device=device), real if self.device == AUTO else None
                )
        features = hidden.last_hidden_state.cpu().numpy()
        return [features[row, : len(own)] for row, own in enumerate(tokens)]

    @functools.cached_property
    def identity(self) -> str:
        """Returns a hash of the name, the files and the length, which determine the features."""
        files = sorted(each for kind in _FILES for each in folder_of(self.name).glob(kind))
        stamps = [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        batched = "-batched" * (self.device == AUTO)
        return f"{stable_hash(self.name, stamps, self.length):016x}{batched}"


@functools.cache
def folder_of(name: str, files: tuple[str, ...] = _FILES) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UsageError(f"{KEY}={name} is not builtin, a folder, or a hub's owner/name.")
    try:
        return download(HUB + name, files)
    except UsageError as error:
        raise UsageError(f"{KEY}={error}\nA local folder will do as well.") from None


@functools.cache
def _tokenizer(name: str) -> Any:
    # Given neither file, transformers makes up a vocabulary in which every word is unknown.
    if not any((folder_of(name) / each).is_file() for each in ("tokenizer.json", "spiece.model")):
        raise UsageError(f"{KEY}={name} has no tokenizer.json or spiece.model.")
    return _load("AutoTokenizer", name)


@functools.cache
def _model(name: str, device: str) -> tuple[Any, Any]:
    import torch

    options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
    model, report = _load("T5EncoderModel", name, **options)
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{KEY}={name} lacks weights, such as {missing[0]}.")
    try:
        return torch, model.eval().to(device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"model.text_device={device} cannot be used: {error}") from None


def _load(kind: str, name: str, **options: Any) -> Any:
    transformers, folder = import_extra("transformers", "transformers"), folder_of(name)
    # Otherwise transformers would list every weight of T5's decoder as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(folder, **options)
    except Exception as error:  # Each file format raises errors of its own.
        raise UsageError(f"{KEY}={name} cannot be loaded as a T5: {error}") from None
