"""Runs Flan-T5's encoder through `transformers`, with weights from a hub or a folder."""

import functools
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep.datasets import stable_hash
from twinstep.errors import import_extra
from twinstep.weights import HUB, download

WIDTHS = {
    f"google/flan-t5-{size}": width
    for size, width in {"small": 512, "base": 768, "large": 1024, "xl": 2048, "xxl": 4096}.items()
}
"""Lists the known encoders' widths, so that building or counting a model downloads nothing."""
_KEY, _CONFIG = "model.text_encoder", "config.json"
_FILES = ("*.json", "spiece.model", "*.safetensors")
_IN_USE = threading.Lock()  # Training and evaluation each have a loader thread.


def width_of(name: str) -> int:
    if name in WIDTHS:
        return WIDTHS[name]
    path = _folder(name, (_CONFIG,)) / _CONFIG
    try:
        return int(json.loads(path.read_text("utf-8-sig"))["d_model"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{_KEY}={name} is no T5: it needs a {_CONFIG} with d_model.") from None


@dataclass(frozen=True)
class T5:
    name: str
    length: int
    device: str = "cpu"

    def encode(self, caption: str) -> np.ndarray:
        """Encodes a caption alone and unpadded, so that its features never depend on its batch."""
        with _IN_USE:
            torch, model = _model(self.name, self.device)
            tokens = _tokenizer(self.name)(caption, truncation=True, max_length=self.length)
            with torch.no_grad():
                hidden = model(torch.tensor([tokens.input_ids], device=self.device))
            return np.asarray(hidden.last_hidden_state[0].cpu().numpy())

    def count(self, caption: str) -> int:
        with _IN_USE:
            return len(_tokenizer(self.name)(caption, verbose=False).input_ids)

    @functools.cached_property
    def identity(self) -> str:
        """Returns a hash of the name, the files and the length, which determine the features."""
        files = sorted(each for kind in _FILES for each in _folder(self.name).glob(kind))
        stamps = [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        return f"{stable_hash(self.name, stamps, self.length):016x}"


@functools.cache
def _folder(name: str, files: tuple[str, ...] = _FILES) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UsageError(f"{_KEY}={name} is not builtin, a folder, or a hub's owner/name.")
    try:
        return download(HUB + name, files)
    except UsageError as error:
        raise UsageError(f"{_KEY}={error}\nA local folder will do as well.") from None


@functools.cache
def _tokenizer(name: str) -> Any:
    # Given neither file, transformers makes up a vocabulary in which every word is unknown.
    if not any((_folder(name) / each).is_file() for each in ("tokenizer.json", "spiece.model")):
        raise UsageError(f"{_KEY}={name} has no tokenizer.json or spiece.model.")
    return _load("AutoTokenizer", name)


@functools.cache
def _model(name: str, device: str) -> tuple[Any, Any]:
    import torch

    options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
    model, report = _load("T5EncoderModel", name, **options)
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{_KEY}={name} lacks weights, such as {missing[0]}.")
    try:
        return torch, model.eval().to(device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"model.text_device={device} cannot be used: {error}") from None


def _load(kind: str, name: str, **options: Any) -> Any:
    transformers, folder = import_extra("transformers", "transformers"), _folder(name)
    # Otherwise transformers would list every weight of T5's decoder as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(folder, **options)
    except Exception as error:  # Each file format raises errors of its own.
        raise UsageError(f"{_KEY}={name} cannot be loaded as a T5: {error}") from None
