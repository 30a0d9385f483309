"""Declares the keys that all datasets of pictures share, and assembles their `Data`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from twinstep import terminal
from twinstep.contracts.data import Data, Dataset
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.settings import OPERATIONAL, Count, Folder, Fraction, SettingError, Within
from twinstep.data.images.decoding import MAX_PIXELS, PILLOW_MAX_PIXELS
from twinstep.data.images.leaks import hold_out_pictures, warn_of_shared_pictures
from twinstep.data.images.levels import Levels, PixelRange, range_for
from twinstep.data.images.pixels import Pixels
from twinstep.data.images.source import ImageSource, Split
from twinstep.data.images.splits import UNLABELLED, hold_out
from twinstep.data.images.survey import sampled_levels
from twinstep.data.images.transforms import Augmentation, Preprocessing, Resize
from twinstep.data.released import in_format_1
from twinstep.data.tree import visible_entries
from twinstep.errors import UsageError

Side = Annotated[int, Within(1, 8192)]
Size = Side | tuple[Side, Side]
Aspect = Annotated[float, Within(0.01, 100)]
CaptionBytes = Annotated[int, Within(1, 2**16)]
"""Annotates a setting for the width of a batch's column `caption`, from 1 to 65,536 bytes."""
CAPTION_BYTES = 2048


@dataclass(frozen=True, kw_only=True)
class ImageDataset(Dataset):
    """Holds the settings for resizing, augmenting and splitting any dataset of pictures."""

    resize: Resize = "box_bicubic"
    """Selects the resampling filter.

    `box_bicubic` first halves large pictures for a centre crop, and is otherwise bicubic.
    """
    augment: bool = True
    """Makes training crop and flip at random. Otherwise it gets centre crops, like evaluation."""
    crop_area: tuple[Fraction, Fraction] | None = (0.2, 1.0)
    """Bounds the share of the picture that a random crop covers. Null takes the centre crop."""
    crop_aspect: tuple[Aspect, Aspect] = (3 / 4, 4 / 3)
    """Bounds a random crop's width over its height, relative to that ratio in `image_size`."""
    slide: bool = False
    """Takes the largest crop at a random place along the longer side. It needs `crop_area=null`."""
    flip: bool = True
    """Mirrors half of the training pictures."""
    val_fraction: Annotated[float, Within(0, 0.9)] = 0.1
    """Sets the share of each class that is held out, if the data has no held-out split."""
    split_seed: Count = 0
    """Decides which examples `val_fraction` holds out. The run's `seed` does not affect them."""

    def __post_init__(self) -> None:
        for name in ("crop_area", "crop_aspect"):
            if (bounds := getattr(self, name)) and not 0 < bounds[0] <= bounds[1]:
                raise SettingError(f"{name}={list(bounds)} should be above 0, lower bound first.")
        if not self.augment and (idle := self.changed("crop_area", "crop_aspect", "slide", "flip")):
            raise SettingError(f"{idle} has no effect without dataset.augment=true.")
        if not self.crop_area and self.changed("crop_aspect"):
            raise SettingError("crop_aspect has no effect with dataset.crop_area=null.")
        if self.crop_area and self.slide:
            raise SettingError("slide=true needs dataset.crop_area=null.")
        if len(set(classes := getattr(self, "classes", ()))) < len(classes):
            raise SettingError(f"classes={list(classes)} names a class twice.")
        if (ends := getattr(self, "pixel_range", None)) and not ends[0] < ends[1]:
            raise SettingError(f"pixel_range={list(ends)} should have the lower value first.")

    def changed(self, *names: str) -> str | None:
        """Returns the first of the named settings that differs from its default, or None."""
        return next((n for n in names if getattr(self, n) != getattr(type(self), n)), None)

    def assemble(
        self,
        train: Split,
        val: Split | None,
        classes: Sequence[str],
        target: Preprocessing,
        **options: Any,
    ) -> Data:
        """Returns the `Data` for these splits, with its augmentation, fingerprint and facts.

        If `val` is None, `val_fraction` of `train` is held out. `classes` lists the class names,
        and is empty for unlabelled data. `options` are passed on to each `ImageSource`.
        """
        if not len(train.store if train.rows is None else train.rows):
            raise UsageError("The dataset has no training examples.")
        whole = None if val else train
        if not val:
            train, val = self._hold_out(train)
        elif name := self.changed("val_fraction", "split_seed"):
            raise UsageError(f"dataset.{name} has no effect, as the data has a held-out split.")
        augmentation = None
        if self.augment and (self.crop_area or self.slide or self.flip):
            augmentation = Augmentation(
                area=self.crop_area,
                aspect=self.crop_aspect,
                slide=self.slide,
                flip=self.flip,
                reduced_jpeg=(approximate := getattr(self, "reduced_jpeg", False)),
                vectorised=approximate and not in_format_1(),
            )
        classes = list(classes or UNLABELLED)
        content = train.digest, val and val.digest, self.val_fraction, self.split_seed
        digest = stable_hash(*content, ascii(classes), *target.shape, target.resize)
        digest = (
            stable_hash(digest, *map(float, target.pixel_range)) if target.pixel_range else digest
        )
        options["measured_range"] = not getattr(self, "pixel_range", None)
        source = partial(ImageSource, target=target, **options)
        return Data(
            train=source(split=train, augmentation=augmentation),
            val=source(split=val) if val else None,
            further={"all": partial(source, split=whole)} if whole and val else {},
            fingerprint=f"{digest:016x}",
            facts={
                "image_size": [target.height, target.width],
                "channels": target.channels,
                "num_classes": len(classes),
                "class_names": classes,
                "preprocessing": target.as_fact(),
                "augmented": augmentation is not None,
            },
        )

    def _hold_out(self, whole: Split) -> tuple[Split, Split | None]:
        return hold_out(whole, self.val_fraction, self.split_seed)

    def _pixel_range(self, sample: Sequence[Levels]) -> PixelRange | None:
        return range_for(sample, getattr(self, "pixel_range", None), by_type=in_format_1())


@dataclass(frozen=True, kw_only=True)
class EncodedImages(ImageDataset):
    """Holds the settings for pictures in formats such as JPEG, each with its own size and mode.

    A subclass implements `open`, which builds a `Split` for each split and returns `from_files(…)`.
    """

    image_size: Size = 256
    """Sets the side of the model's input, or its [height, width]."""
    channels: Literal[1, 3] = 3
    """Selects grey (1) or RGB (3), whatever the files hold."""
    max_pixels: Annotated[int, Within(1, PILLOW_MAX_PIXELS)] = MAX_PIXELS
    """Limits a picture's pixels. A larger picture counts as damaged, and is never decoded."""
    reduced_jpeg: bool = True
    """Decodes a JPEG at a half, a quarter or an eighth of its size, if its random crop allows.

    It also resizes random crops with vector instructions. `false` gives exactly Pillow's pixels.
    """
    pixel_range: tuple[float, float] | None = None
    """Sets the values of black and white in pictures of more than 8 bits.

    By default they are chosen from a sample of the pictures, and printed.
    """
    # This changes nothing before the first damaged example, so a stopped run may resume with it.
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Gives a damaged example zero weight and counts it, instead of stopping the run."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Sets where indexes are kept. The default is `$XDG_CACHE_HOME/twinstep`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.reduced_jpeg or (self.augment and self.crop_area)):
            raise SettingError("reduced_jpeg has no effect without random crops.")

    def _hold_out(self, whole: Split) -> tuple[Split, Split | None]:
        train, val = hold_out_pictures(whole, self.val_fraction, self.split_seed, self.cache)
        if val and val.rows is not None and train.rows is not None:
            terminal.say(
                f"val: {len(val.rows):,} of the {len(train.rows) + len(val.rows):,} examples, by "
                f"dataset.val_fraction={self.val_fraction:g}. The split `all` has them all."
            )
        return train, val

    def from_files(
        self,
        train: Split,
        val: Split | None,
        classes: Sequence[str] = (),
        caption_bytes: int | None = None,
    ) -> Data:
        """Returns the `Data` for these splits, preprocessed and augmented as the settings say.

        If `val` is None, `val_fraction` of `train` is held out. `classes` lists the class names, if
        there are labels. With `caption_bytes`, batches have a column `caption` of that width.
        """
        height, width = sides(self.image_size)
        splits = [each for each in (train, val) if each and len(each.store)]
        sample = [x for each in splits for x in sampled_levels(each, self.max_pixels, self.cache)]
        if val and len(splits) > 1:
            warn_of_shared_pictures(train, val, self.cache)
        target = Preprocessing(
            height=height,
            width=width,
            channels=self.channels,
            resize=self.resize,
            max_pixels=self.max_pixels,
            pixel_range=self._pixel_range(sample),
        )
        options = {"skip_damaged": self.skip_damaged, "cache": self.cache}
        return self.assemble(train, val, classes, target, caption_bytes=caption_bytes, **options)


def with_test(data: Data, test: Callable[[], Split] | None, val_is_test: bool) -> Data:
    """Adds the split `test` to what `from_files` returned. It is read only when it is asked for."""
    train = data.train
    assert isinstance(train, ImageSource)

    def opened(split: Callable[[], Split]) -> ImageSource:
        source = replace(train, split=split(), augmentation=None)
        if not isinstance(source.split.store, Pixels):
            warn_of_shared_pictures(train.split, source.split, train.cache)
        return source

    further = {"test": partial(opened, test)} if test else {}
    return replace(data, further={**further, **data.further}, val_is_test=val_is_test)


def check_encoding(name: str | None) -> None:
    """Raises `SettingError` unless the setting `encoding` is None or names a text encoding."""
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise SettingError(
            f"encoding={name} is unknown. Use a name such as utf-8 or cp1252."
        ) from None


def sides(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def check_present(name: str, value: str) -> None:
    """Raises `UsageError` if the path `value` is missing, inaccessible or an empty folder.

    `name` is the setting's key without `dataset.`, such as `root`, and appears in the message.
    """
    path = Path(value)
    try:
        path.stat()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        reason = "does not exist" if missing else f"cannot be read: {error.strerror}"
        raise UsageError(f"dataset.{name}={value} {reason}.") from None
    if path.is_dir() and not any(visible_entries(path)):
        raise UsageError(f"dataset.{name}={value} is an empty folder.")
