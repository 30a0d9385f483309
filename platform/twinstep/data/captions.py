"""Batches hold only numbers, so a caption travels as a row of UTF-8 bytes, padded with zeros."""

from collections.abc import Sequence

import numpy as np


def encode_captions(captions: Sequence[str], length: int) -> np.ndarray:
    content = b"".join(caption.encode().ljust(length, b"\0") for caption in captions)
    return np.frombuffer(bytearray(content), np.uint8).reshape(len(captions), length)


def decode_captions(column: np.ndarray) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode() for row in np.asarray(column, np.uint8)]
