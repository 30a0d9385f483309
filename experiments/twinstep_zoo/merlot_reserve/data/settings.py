"""Declares the keys that video datasets share, and reports the videos that cannot be used."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from twinstep import Dataset, UsageError, terminal
from twinstep.datasets import check_encoding, check_present, in_format_1, split_named, stable_hash
from twinstep.errors import import_extra
from twinstep.settings import OPERATIONAL, DataPath, Folder, SettingError, Within
from twinstep_zoo.merlot_reserve.data.segments import Format
from twinstep_zoo.merlot_reserve.data.spectrogram import frames_in
from twinstep_zoo.merlot_reserve.data.subtitles import Reading

PUBLISHED = Format(5.0, (288, 512))
_HELD_OUT = ("val/*", "valid/*", "validation/*")
_MOST_NAMED = 50
Side = Annotated[int, Within(1, 4096)]


@dataclass(frozen=True, kw_only=True)
class VideoDataset(Dataset):
    segment_seconds: Annotated[float, Within(0.1, 60)] = PUBLISHED.seconds
    """Sets the length of a segment, which has one frame and three clips of sound."""
    frame_size: tuple[Side, Side] = PUBLISHED.frame_size
    """Limits the shorter and the longer side of a stored frame, in pixels."""
    language: str | None = None
    """Prefers subtitles named like `talk.LANGUAGE.vtt`, and ignores other languages."""
    held_out: tuple[str, ...] = _HELD_OUT
    """Lists patterns for the held-out videos' paths. By default, the usual names of splits tell."""
    val_fraction: Annotated[float, Within(0, 0.9)] = 0.1
    """Sets the share of sources that is held out if no video is named as held out."""
    source_pattern: str | None = None
    """Gives a regular expression for the part of a path that clips of one recording share."""
    encoding: str | None = None
    """Names the text files' encoding, such as `cp1252`. By default it is detected for each file."""
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Leaves out videos without sound or subtitles, or with a broken stream, and names them."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for prepared segments. The default is `$XDG_CACHE_HOME/twinstep`."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        try:
            re.compile(self.source_pattern or "")
        except re.error as error:
            raise SettingError(f"source_pattern is no regular expression: {error}.") from None

    @property
    def folder(self) -> Path:
        raise NotImplementedError

    @property
    def reading(self) -> Reading:
        return Reading(self.encoding, in_format_1())

    @property
    def format(self) -> Format:
        return Format(self.segment_seconds, self.frame_size)

    @property
    def holds_out_test(self) -> bool:
        """Says whether `held_out` names test videos, whose metrics must decide nothing."""
        named = not in_format_1() and "test" in map(split_named, self.held_out)
        return named or any(each.lower().startswith("test") for each in self.held_out)

    def check(self) -> None:
        check_present("root", str(self.folder))
        if not self.folder.is_dir():
            raise UsageError(f"dataset.root={self.folder} is a file. Name its folder.")
        import_extra("av", "video")

    def split(self, names: list[str]) -> set[str]:
        """Returns the videos that a run of format 1 holds out."""
        if held := {n for n in names if any(fnmatchcase(n, each) for each in self.held_out)}:
            self.refuse_idle_fraction()
            return held
        self.refuse_idle_patterns()
        return self.drawn(names)

    def drawn(self, names: list[str]) -> set[str]:
        """Draws `val_fraction` of the names, but leaves at least one for training."""
        count = min(len(names) - 1, -int(-round(len(names) * self.val_fraction, 6) // 1))
        return set(sorted(names, key=lambda name: stable_hash("held out", name))[:count])

    def refuse_idle_fraction(self) -> None:
        if self.val_fraction != VideoDataset.val_fraction:
            raise UsageError(
                "dataset.val_fraction has no effect, as the videos' names or dataset.held_out say "
                "which are held out. To draw them instead, add dataset.held_out=[]."
            )

    def refuse_idle_patterns(self) -> None:
        if self.held_out not in (_HELD_OUT, ()):
            raise UsageError(
                f"dataset.held_out={list(self.held_out)} matches no usable video in {self.folder}."
            )


@dataclass(frozen=True, kw_only=True)
class InRoot(VideoDataset):
    root: DataPath
    """Names the folder that holds the videos, at any depth."""

    @property
    def folder(self) -> Path:
        return Path(self.root)


@dataclass(frozen=True, kw_only=True)
class BuiltIn(VideoDataset):
    @property
    def folder(self) -> Path:
        return Path(__file__).with_name("slideshow")


def facts_of(form: Format) -> dict[str, Any]:
    return {
        "segment_seconds": form.seconds,
        "frame_size": list(form.frame_size),
        "spectrogram_frames": frames_in(form.seconds),
    }


@dataclass
class Problems:
    """Collects the videos that cannot be used, so that one attempt reports them all."""

    skip: bool
    found: dict[str, str] = field(default_factory=dict)

    def refuse(self, root: Path) -> None:
        if self.found and not self.skip:
            way_out = "Mend them, or add dataset.skip_damaged=true to leave them out."
            raise UsageError(f"{self._listed(root, 'cannot be used')}\n{way_out}")

    def warn(self, root: Path) -> None:
        if self.found:
            terminal.warn(self._listed(root, "left out"))

    def _listed(self, root: Path, outcome: str) -> str:
        lines = [f"{name} {problem}" for name, problem in sorted(self.found.items())]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
        return "\n  ".join([f"{len(self.found)} video(s) in {root} {outcome}:", *lines])
