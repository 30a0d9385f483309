"""Reads the original's data format: JSON Lines records with a long and a short caption."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import Data, UsageError
from twinstep.caching import (
    Index,
    IndexBuilder,
    IndexContents,
    MappedArray,
    Texts,
    TextsWriter,
    indexed,
)
from twinstep.datasets import check_encoding, check_present, in_format_1, split_named
from twinstep.files import Column, read_table
from twinstep.images import (
    CaptionBytes,
    Damaged,
    EncodedImages,
    Listed,
    Preprocessing,
    Resize,
    Split,
    index_tables,
    layout_of_tables,
    nearest_ratio,
    parted,
    report_unused,
    warn_of_pooled_splits,
    with_test,
)
from twinstep.settings import DataPath, Fraction, as_number
from twinstep_zoo.infinity.captions import chosen_caption
from twinstep_zoo.infinity.picture_paths import PATH, starting_folder
from twinstep_zoo.infinity.scales import RATIOS

_LONG, _ASPECT = (Column("", [each]) for each in ("long_caption", "h_div_w"))
_SHORT, _KIND = (Column("", [each], needed=False) for each in ("text", "long_caption_type"))
_ROUNDING = 0.01
_INDEX = "records", 2
"""Names the index and its version, so that one without the rows' splits is built again."""


@dataclass(frozen=True, kw_only=True)
class Records(EncodedImages):
    root: DataPath
    """Names a folder of files called `<ratio>_<count>.jsonl`, or one such file."""
    val_root: DataPath | None = None
    """Names the folder or file of held-out records, unless `root` has some named `val`."""
    images: DataPath | None = None
    """Names the folder that relative image paths start from.

    By default it is the records' folder, its subfolder `images` or the working folder, whichever
    has the pictures.
    """
    encoding: str | None = None
    """Names the records' encoding, such as `cp1252`. By default it is detected for each file."""
    short_chance: Fraction = 0.5
    """Sets the probability that an example uses its short caption."""
    vary_length: bool = True
    """Cuts each model-written long caption after a random sentence."""
    caption_bytes: CaptionBytes = 8192
    """Sets the width of the batch's `caption` column. A longer caption counts as damaged."""
    resize: Resize = "lanczos"
    """Chooses the resampling filter that resizes pictures."""
    augment: bool = False
    """Turns on random crops in training."""
    crop_area: tuple[Fraction, Fraction] | None = (0.9, 1.0)
    """Sets the range of a random crop's share of the picture. Null takes the centre crop."""
    flip: bool = False
    """Mirrors half of the training pictures, even though captions may mention left and right."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)

    def check(self) -> None:
        for key in ("root", "val_root", "images"):
            if value := getattr(self, key):
                check_present(key, value)

    def open(self) -> Data:
        self.check()
        layout = layout_of_tables(root := Path(self.root), ".jsonl", self.cache)
        places = [(root, layout.train), *([(root, layout.val)] if layout.val else [])]
        if self.val_root:
            others = layout_of_tables(Path(self.val_root), ".jsonl", self.cache)
            places[1:] = [(Path(self.val_root), others.val or others.train)]
        held_out = [file for _, files in places[1:] for file in files]
        layout.report(root, held_out)
        (train, *val), indexes = zip(*(self._split(*each) for each in places), strict=True)
        report_unused(root, indexes)
        parts = [train, val[0] if val else None, None]
        # A file such as `train.jsonl` may rightly draw on the folders of several splits.
        is_named = val or layout.test or any(split_named(each.name) for each in layout.train)
        if indexes[0].notes["rows are split"] and not (is_named or in_format_1()):
            parts = parted(train, indexes[0])
        else:
            warn_of_pooled_splits(root, indexes[0])
        if parts[1] and (idle := self.changed("val_fraction", "split_seed")):
            raise UsageError(
                f"dataset.{idle} has no effect, as the data has a held-out split. If the "
                f"experiment sets it, remove it with '~dataset.{idle}'."
            )
        data = self.from_files(parts[0] or train, parts[1], (), self.caption_bytes)

        def test() -> Split:
            return parts[2] or self._split(root, layout.test)[0]

        on_test = bool(self.val_root) and split_named(places[-1][0].name) == "test"
        return with_test(data, test if layout.test or parts[2] else None, on_test)

    def _split(self, root: Path, files: Sequence[Path]) -> tuple[Split, Index]:
        if not files or files[0].suffix.lower() != ".jsonl":
            raise UsageError(f"{root} should be a .jsonl file, or a folder that has some.")
        images = self.images or starting_folder(files, self.encoding, self.cache)
        build = functools.partial(_index, files, images, self.encoding)
        index = indexed(self.cache, root, build, *_INDEX, *files, images, self.encoding)
        texts = index.texts("names"), index.texts("captions"), index.texts("short")
        columns = index.columns["aspects"], index.columns["by_model"]
        return Split(_Store(files[0].parent, *texts, *columns, self), index.digest), index


@dataclass(frozen=True)
class _Store(Listed):
    short: Texts
    aspects: MappedArray
    by_model: MappedArray
    settings: Records

    def known_aspects(self) -> np.ndarray:
        return self.aspects.array

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        image, stated = super().image(row, target), float(self.aspects.array[row])
        real = image.height / image.width
        if (
            abs(real - stated) > _ROUNDING
            and len(set(nearest_ratio(np.array([real, stated]), RATIOS))) > 1
        ):
            raise Damaged(f"has a height over width of {real:.3f}, but h_div_w says {stated:.3f}")
        return image

    def drawn_caption(self, row: int, drawn: np.ndarray) -> str:
        cuts = self.settings.vary_length and self.by_model.array[row]
        brief = drawn[0] < self.settings.short_chance
        return chosen_caption(self.captions[row], self.short[row], brief, cuts, drawn[1])


def _index(
    files: Sequence[Path], images: str | None, encoding: str | None, builder: IndexBuilder
) -> IndexContents:
    short, aspects, by_model = TextsWriter(), [], []
    for file in files:
        builder.watch(file)
        for line, (_, long, aspect, text, kind) in read_table(
            file, [PATH, _LONG, _ASPECT, _SHORT, _KIND], encoding
        ):
            if (number := as_number(aspect)) is None or number <= 0:
                raise UsageError(f"{file}, line {line}, needs an h_div_w above 0, not {aspect!r}.")
            if not all(isinstance(each, str | None) for each in (long, text)):
                raise UsageError(f"{file}, line {line}, has a caption that is not text.")
            short.append((text or "").encode(errors="replace").decode())
            aspects.append(number)
            by_model.append((kind or "user_prompt") != "user_prompt")
            builder.digest(number, text or "", by_model[-1])
    columns, notes = index_tables(files, [PATH, _LONG], images, builder, encoding)
    own = {"aspects": np.array(aspects, np.float32), "by_model": np.array(by_model)}
    return {**columns, **short.columns("short"), **own}, notes
