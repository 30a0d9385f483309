"""Defines the datasets that follow the original's protocols for rFID and zero-shot accuracy."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from PIL import Image

from twinstep import Data, UsageError, terminal
from twinstep.caching import evenly_spaced
from twinstep.images import Damaged, ImageFolder, ImageSource, Preprocessing, Resize
from twinstep.settings import SettingError, Within
from twinstep_zoo.fid import SPLITS
from twinstep_zoo.unitok.cropping import CentreCrop

_SAMPLED = 100


@dataclass(frozen=True, kw_only=True)
class _HeldOutFolder(ImageFolder):
    """Holds out a whole folder, or its validation split if it has one."""

    resize: Resize = "bicubic"
    """Selects the resampling filter."""
    augment: bool = False
    """Is off, since these pictures are never trained on."""
    val_fraction: Annotated[float, Within(0, 0)] = 0.0
    """Is 0, since all the pictures are held out."""

    def __post_init__(self) -> None:
        if idle := self.changed(
            "augment", "crop_area", "crop_aspect", "slide", "flip", "split_seed"
        ):
            raise SettingError(f"{idle} has no effect, since these pictures are only scored.")
        super().__post_init__()

    def _held_out(self, data: Data, target: Preprocessing, **facts: Any) -> Data:
        source = data.val or data.train
        assert isinstance(source, ImageSource)
        source = replace(source, target=target)
        # Without `class_names`, the folders need not be classes that the model was trained on.
        facts = {**data.facts, "class_names": [], **facts}
        return replace(data, train=source, val=source, facts=facts, further={})


@dataclass(frozen=True, kw_only=True)
class ZeroShotFolder(_HeldOutFolder):
    """Reads class folders for zero-shot accuracy, resized by their short side and cropped."""

    def open(self) -> Data:
        data = super().open()
        if data.facts["num_classes"] < 2:
            raise UsageError(f"{self.root} has no class folders. Sort its pictures into some.")
        target, classes = Preprocessing.from_facts(data.facts), data.facts["class_names"]
        if self.resize == "bicubic":
            target = CentreCrop(**vars(target), resampling=Image.Resampling.BICUBIC)
        return self._held_out(data, target, protocol="zero_shot", zero_shot_classes=classes)


@dataclass(frozen=True, kw_only=True)
class ReferenceFolder(_HeldOutFolder):
    """Reads the reference pictures for rFID, which are cropped without being resized."""

    resize: Resize | None = None  # type: ignore[assignment]
    """Selects a filter with which pictures are first resized by their short side.

    The default only crops, as the original does, whose reference pictures have the right size.
    """

    def open(self) -> Data:
        data = ImageFolder.open(replace(self, resize=self.resize or "bicubic"))
        target = Preprocessing.from_facts(data.facts)
        if not self.resize:
            target = CentreCrop(**vars(target), resampling=None)
        data = self._held_out(data, target, protocol="rfid")
        assert isinstance(data.val, ImageSource)
        if len(data.val) < SPLITS:
            raise UsageError(
                f"{self.root} has {len(data.val)} picture(s), and rFID needs {SPLITS}."
            )
        if not self.resize:
            _warn_of_other_sizes(data.val)
        return data


def _warn_of_other_sizes(source: ImageSource) -> None:
    store, target = source.split.store, source.target
    for row in evenly_spaced(len(store), _SAMPLED):
        try:
            width, height = store.size(row, target)
        except Damaged:
            continue  # Reading it reports that.
        if (width, height) != (target.width, target.height):
            terminal.warn(
                f"{store.name(row)} has {width}×{height} pixels, but published figures use "
                f"reference pictures of {target.width}×{target.height}. Pictures are cropped "
                "without being resized, unless you add dataset.resize=bicubic."
            )
            return
