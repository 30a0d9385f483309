"""Finds each sample's picture and caption among a shard's members, and reads the caption.

As in WebDataset, a member's name up to its first dot is its sample's key, and the rest is a field.
"""

import json
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from twinstep.data.images.captioned.listed import CAPTION_NAMES, IMAGE_NAMES
from twinstep.data.images.captioned.text import caption_in, encoding_for
from twinstep.data.images.decoding import Damaged, is_image
from twinstep.data.tree import is_hidden
from twinstep.errors import UsageError, listing

Pair = tuple[str, str]
"""Holds the names of a sample's picture and of its caption. One that is missing is empty."""
Read = Callable[[str], bytes | None]
"""Gives a member's content by its name."""

_TEXTS = (".txt", ".text", ".caption")


def key_of(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


@dataclass(frozen=True)
class Fields:
    image: str | None = None
    caption: str | None = None
    first_line: bool = False
    encoding: str | None = None
    only_stems: bool = False
    """Pairs only `NAME.jpg` with `NAME.txt`, as a run of format 1 does."""
    shared_encoding: str | None = None
    """Holds the guess for all captions that are not UTF-8, if an index has made one."""

    def wants(self, name: str) -> bool:
        if is_hidden(posixpath.basename(name)):
            return False
        if self.only_stems:
            return is_image(name) or name.lower().endswith(".txt")
        is_named = any(_is_field(name, each) for each in (self.image, self.caption) if each)
        return is_named or is_image(name) or name.lower().endswith((*_TEXTS, ".json"))

    def paired(self, names: Iterable[str], shard: object, read: Read) -> list[Pair]:
        """Returns the samples among the members that it wants, in the order of their first ones."""
        places = {name: number for number, name in enumerate(names)}
        if self.only_stems:
            return _by_stems(list(places))
        samples: dict[str, list[str]] = {}
        for name in places:
            samples.setdefault(key_of(name), []).append(name)
        found = [(each, self._of_one_key(each, shard, read)) for each in samples.values()]
        pairs = _without_stand_ins(found)
        return sorted(pairs, key=lambda pair: min(places[name] for name in pair if name))

    def _of_one_key(self, names: list[str], shard: object, read: Read) -> list[Pair]:
        pictures = [name for name in names if self._is_picture(name)]
        pairs = self._pairs_among(names, pictures, self._texts(names, pictures, read), shard)
        for picture, _ in pairs if len(set(map(stem_of, pictures))) < len(pictures) else ():
            if len(twins := [n for n in pictures if stem_of(n) == stem_of(picture)]) > 1:
                raise _unclear(twins, "image_column", shard)
        return pairs

    def _is_picture(self, name: str) -> bool:
        if not self.image:
            return is_image(name)
        is_exact = _field_of(name) == self.image.lower().lstrip(".")
        return is_exact or (is_image(name) and _is_field(name, self.image))

    def _texts(self, names: list[str], pictures: list[str], read: Read) -> list[str]:
        """Returns the members that may be captions, or none if JSON has a better claim."""
        if self.caption:
            return [n for n in names if _is_field(n, self.caption) and n not in pictures]
        texts = [n for n in names if n.lower().endswith(_TEXTS)]
        own = {*pictures, *map(stem_of, pictures)}
        if not texts or any(_is_usual(n, CAPTION_NAMES) or stem_of(n) in own for n in texts):
            return texts
        return [] if any(is_json(n) and self._has_caption(n, read) for n in names) else texts

    def _has_caption(self, name: str, read: Read) -> bool:
        try:
            return any(self.captions(read(name) or b"", in_json=True))
        except Damaged:
            return False

    def _pairs_among(
        self, names: list[str], pictures: list[str], texts: list[str], shard: object
    ) -> list[Pair]:
        captions = texts or [name for name in names if is_json(name)]
        usual = [n for n in pictures if _is_usual(n, IMAGE_NAMES)]
        usual_texts = [n for n in texts if _is_usual(n, CAPTION_NAMES)]
        # `0.image.jpg` with `0.caption.txt` goes before `0.mask.png` with `0.mask.txt`.
        if len(usual) == len(usual_texts) == 1 and stem_of(usual[0]) not in map(stem_of, texts):
            return [(usual[0], usual_texts[0])]
        # Names with dots of their own, such as `2024.01.a.jpg`, put several samples under one key.
        wanted = {*pictures, *captions}
        pairs = _by_stems([n for n in names if n in wanted], pictures)
        whole = [pair for pair in pairs if all(pair)]
        if not (pictures and captions) or whole:
            return pairs if texts else [pair for pair in pairs if pair[0]]
        picture = _chosen(pictures, IMAGE_NAMES, "image_column", shard)
        return [(picture, _chosen(captions, CAPTION_NAMES, "caption_column", shard))]

    def captions(self, content: bytes, in_json: bool) -> list[str]:
        """Returns the caption in a member, or the several that a JSON member may list."""
        encoding = encoding_for(content, self.encoding, self.shared_encoding)
        if not in_json:
            return [caption_in(content, self.first_line, encoding)]
        try:
            found = json.loads(caption_in(content, False, encoding))
        except (ValueError, RecursionError):
            raise Damaged("has a .json member that is not JSON") from None
        if isinstance(found, dict):
            entries = {key.strip().lower(): each for key, each in found.items()}
            is_entry = self.caption and not is_json(f".{self.caption}")
            usual = [str(self.caption).lower()] if is_entry else CAPTION_NAMES
            if not (key := next((each for each in usual if each in entries), None)):
                raise Damaged(
                    f"has no {usual[0]} in its .json member, but {listing(found) or 'nothing'}. "
                    "Name the caption's field with dataset.caption_column=…"
                )
            found = entries[key]
        texts = found if isinstance(found, list) else [found or ""]
        if not all(isinstance(each, str) for each in texts):
            raise Damaged("has a caption in its .json member that is not text")
        texts = [each.encode(errors="replace").decode() for each in texts if each.strip()] or [""]
        return [
            each.strip().splitlines()[0] if each and self.first_line else each for each in texts
        ]


def _field_of(name: str) -> str:
    return posixpath.basename(name).partition(".")[2].lower()


def _is_field(name: str, field: str) -> bool:
    """Takes `input.png`, and also `input`, for the field of `0001.input.png`."""
    return field.lower().lstrip(".") in (own := _field_of(name), stem_of(own))


def _is_usual(name: str, usual: Sequence[str]) -> bool:
    return stem_of(_field_of(name)) in ("", *usual)


def _without_stand_ins(keys: Sequence[tuple[list[str], list[Pair]]]) -> list[Pair]:
    """Keeps `1.depth.png` from standing in for a missing `1.jpg`, if other keys pass it over."""
    spare = {
        _field_of(name)
        for names, pairs in keys
        if len(pairs) == 1 and all(pairs[0])
        for name in names
        if name not in pairs[0] and not is_json(name)
    }

    def kept(name: str, usual: Sequence[str]) -> str:
        return "" if _field_of(name) in spare and not _is_usual(name, usual) else name

    def checked(picture: str, text: str) -> Pair:
        if not (spare and picture and text) or stem_of(text) in (picture, stem_of(picture)):
            return picture, text
        return (picture, kept(text, CAPTION_NAMES)) if kept(picture, IMAGE_NAMES) else ("", text)

    return [checked(*pair) for _, pairs in keys for pair in pairs]


def _by_stems(names: Sequence[str], pictures: Iterable[str] | None = None) -> list[Pair]:
    """Pairs `a.jpg` with `a.txt`. Given the `pictures`, it pairs it with `a.jpg.txt` as well."""
    known = set(pictures or ())
    stems: dict[str, list[str]] = {}
    for name in names:
        is_picture = is_image(name) if pictures is None else name in known
        stems.setdefault(stem_of(name), ["", ""])[not is_picture] = name
    for stem, (picture, text) in stems.items():
        if stem in known and not picture:
            stems[stem_of(stem)][1] = stems[stem_of(stem)][1] or text
    return [
        (picture, text)
        for stem, (picture, text) in stems.items()
        # 0001.depth.png is a further field of 0001, not a sample without a caption.
        if (picture and text) or stem_of(stem) not in stems
    ]


def _chosen(names: Sequence[str], usual: Sequence[str], key: str, shard: object) -> str:
    """Returns the only member, or else the only one without a field name or with a usual one."""
    plain = [name for name in names if not stem_of(_field_of(name))]
    for found in (names, plain, [n for n in names if stem_of(_field_of(n)) in usual]):
        if len(found) == 1:
            return found[0]
    raise _unclear(names, key, shard)


def _unclear(names: Sequence[str], key: str, shard: object) -> UsageError:
    return UsageError(
        f"The sample {key_of(names[0])} in {shard} has the fields "
        f"{listing(map(_field_of, names))}. Name the one to use, as in "
        f"dataset.{key}={_field_of(names[0])}"
    )
