"""Declares the keys that video datasets share, and reports the videos that cannot be used."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from twinstep import Dataset, UsageError, terminal
from twinstep.datasets import check_present, stable_hash
from twinstep.errors import import_extra
from twinstep.settings import OPERATIONAL, DataPath, Folder, Within
from twinstep_zoo.merlot_reserve.data.segments import Format
from twinstep_zoo.merlot_reserve.data.spectrogram import frames_in
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable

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
    """Lists patterns for the paths of the held-out videos, relative to the root."""
    val_fraction: Annotated[float, Within(0, 0.9)] = 0.1
    """Sets the share of videos that is held out if none matches `held_out`."""
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Leaves out videos without sound or subtitles, or with a broken stream, and names them."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for prepared segments. The default is `$XDG_CACHE_HOME/twinstep`."""

    @property
    def folder(self) -> Path:
        raise NotImplementedError

    @property
    def format(self) -> Format:
        return Format(self.segment_seconds, self.frame_size)

    @property
    def holds_out_test(self) -> bool:
        """Says whether `held_out` names test videos, whose metrics must decide nothing."""
        return any(each.lower().startswith("test") for each in self.held_out)

    def check(self) -> None:
        check_present("root", str(self.folder))
        if not self.folder.is_dir():
            raise UsageError(f"dataset.root={self.folder} is a file. Name its folder.")
        import_extra("av", "video")

    def split(self, names: list[str]) -> set[str]:
        """Returns the held-out videos' names. `val_fraction` leaves at least one for training."""
        if held := {n for n in names if any(fnmatchcase(n, each) for each in self.held_out)}:
            if self.val_fraction != VideoDataset.val_fraction:
                raise UsageError("dataset.val_fraction has no effect, as dataset.held_out matches.")
            return held
        if self.held_out not in (_HELD_OUT, ()):
            raise UsageError(
                f"dataset.held_out={list(self.held_out)} matches no usable video in {self.folder}."
            )
        count = min(len(names) - 1, -int(-round(len(names) * self.val_fraction, 6) // 1))
        return set(sorted(names, key=lambda name: stable_hash("held out", name))[:count])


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

    @contextlib.contextmanager
    def noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            self.found[name] = str(error)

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
