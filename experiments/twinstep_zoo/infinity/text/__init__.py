"""Provides frozen text encoders, which give both backends the same features."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from twinstep import UsageError

BUILT_IN, AUTO = "builtin", "auto"


class EncoderName(str):
    """Names an encoder as `builtin`, a hub's `owner/name`, or a folder, which is made absolute."""

    @classmethod
    def from_setting(cls, value: Any, key: str) -> "EncoderName":
        if not isinstance(value, str) or not value.strip():
            raise UsageError(f"{key}={value} should be {BUILT_IN}, a hub name or a folder.")
        if value != BUILT_IN and (path := Path(value).expanduser()).exists():
            return cls(os.path.normpath(path.absolute()))
        return cls(value.removeprefix("hf://"))

    def to_setting(self) -> str:
        return str(self)


class Encoder(Protocol):
    def encode(self, caption: str) -> np.ndarray:
        """Returns float32 features, (token, width), cut to the model's longest text.

        If the twin runs the encoder itself, it returns the tokens' int32 ids.
        """

    def count(self, caption: str) -> int:
        """Returns the number of tokens in the caption before `encode` cuts it."""


def padded(encoder: Encoder, captions: Sequence[str], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns zero-padded text, (caption, length, …), and each caption's token count.

    Padding every batch to the same length avoids recompilation.
    """
    encoded = [encoder.encode(caption) for caption in captions]
    features = np.zeros((len(encoded), length, *encoded[0].shape[1:]), encoded[0].dtype)
    for row, tokens in zip(features, encoded, strict=True):
        row[: len(tokens)] = tokens
    return features, np.array([len(tokens) for tokens in encoded], np.int32)
