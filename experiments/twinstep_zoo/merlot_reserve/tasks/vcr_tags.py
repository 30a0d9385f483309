"""Turns VCR's object tags into names in the text, and into coloured boxes on the picture."""

import colorsys
import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from PIL import Image, ImageDraw

from twinstep.errors import import_extra

Sentence = list[str | list[int]]
"""Holds words, and tags that list objects by number."""
_KEPT = 2
"""Limits how many of a tag's objects are named."""
_FILL_ALPHA, _OUTLINE_PIXELS = 32, 2
# VCR splits contractions in ways that Moses does not undo. The released weights saw these mended.
_MENDINGS = {
    " n't": "n't",
    "n' t": "n't",
    r"\s(?=[',.?])": "",
    r"\b'\ss": "'s",
    "-;": " ",
}


def names_of(kinds: Sequence[str]) -> list[str]:
    """Returns "the cup" for the only object of its kind, and "Person 2" for one of several."""
    return [
        f"{kind.capitalize()} {kinds[: number + 1].count(kind)}"
        if kinds.count(kind) > 1
        else f"the {kind}"
        for number, kind in enumerate(kinds)
    ]


def named_in(sentences: Iterable[Sentence]) -> set[int]:
    tags = (word for each in sentences for word in each if isinstance(word, list))
    return {number for tag in tags for number in tag[:_KEPT]}


def as_text(sentence: Sentence, names: Sequence[str]) -> str:
    def spelled(word: str | list[int]) -> str:
        if isinstance(word, list):
            return " and ".join(names[number] for number in word[:_KEPT])
        return word.replace(":", " ")  # Only the separators have colons.

    text = detokenizer().detokenize([spelled(word) for word in sentence])
    for pattern, mended in _MENDINGS.items():
        text = re.sub(pattern, mended, text)
    return " ".join(text.split())


@functools.cache
def detokenizer() -> Any:
    return import_extra("sacremoses", "vcr").MosesDetokenizer(lang="en")


def colour_of(name: str) -> tuple[int, ...]:
    n = int.from_bytes(hashlib.sha256(name.encode()).digest())
    hue, lightness, saturation = n % 1024 / 1024, 0.4 + 0.6 * (n % 1025) / 1025, n % 1023 / 1023
    return tuple(int(255 * each) for each in colorsys.hls_to_rgb(hue, lightness, saturation))


def draw(picture: Image.Image, name: str, box: Sequence[float]) -> None:
    """Draws a box, which is (left, top, right, bottom) in pixels, in its name's colour."""
    (left, right), (top, bottom), colour = sorted(box[::2]), sorted(box[1::2]), colour_of(name)
    ImageDraw.Draw(picture, "RGBA").rectangle(
        (left, top, right, bottom), (*colour, _FILL_ALPHA), (*colour, 255), _OUTLINE_PIXELS
    )
