"""Finds videos, and the subtitles and descriptions that lie beside them."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep.files import normalised_name, visible_entries
from twinstep_zoo.merlot_reserve.data import media, subtitles
from twinstep_zoo.merlot_reserve.data.remarks import Remarks
from twinstep_zoo.merlot_reserve.data.subtitles import Reading, Unusable, Word

METADATA = ("title", "description", "tags")
_LONGEST_FIELD, _HASHED_BYTES = 8000, 2**18
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][a-z0-9]+)*", re.IGNORECASE)


def is_video(name: str) -> bool:
    return name.lower().endswith(media.SUFFIXES)


@dataclass(frozen=True)
class Folder:
    """Indexes one folder's files by stem, so that finding a video's siblings needs no search."""

    path: Path
    names: Sequence[str]

    @classmethod
    def listed(cls, path: Path) -> "Folder":
        return cls(path, sorted(entry.name for entry in visible_entries(path)))

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, str]]]:
        """Maps each stem to its (tag, file name) pairs.

        `talk.en.vtt` is under `talk.en` with no tag, and under `talk` with the tag `en`.
        """
        found: dict[str, list[tuple[str, str]]] = {}
        videos = {normalised_name(Path(name).stem) for name in self.names if is_video(name)}
        for name in self.names:
            stem = normalised_name(Path(name).stem)
            found.setdefault(stem, []).append(("", name))
            if "." in stem and stem not in videos:
                shorter, _, tag = stem.rpartition(".")
                found.setdefault(shorter, []).append((tag, name))
        return found

    def _beside(self, video: str, suffix: str) -> Iterator[tuple[str, Path]]:
        for tag, name in self._by_stem.get(normalised_name(Path(video).stem), ()):
            if name.lower().endswith(suffix):
                yield tag, self.path / name

    def unused(self, videos: Sequence["Video"]) -> Iterator[tuple[str, str]]:
        """Yields the kind and the name of each file that is neither one of `videos` nor theirs."""
        used = {path.name for video in videos for path in video.files}
        owner = {
            path.name: video
            for video in filter(is_video, self.names)
            for suffix in (*subtitles.SUFFIXES, ".json")
            for _, path in self._beside(video, suffix)
        }
        for name in self.names:
            if name in used or is_video(name):
                continue
            if name in owner:
                if owner[name] in used:
                    yield "further subtitle(s) or description(s) of a video", name
            elif name.lower().endswith(subtitles.SUFFIXES):
                yield "subtitle file(s) with no video of the same name", name
            else:
                yield "file(s) that are not videos, subtitles or descriptions", name

    def video(self, name: str, language: str | None = None) -> "Video":
        found: dict[str, Path] = {}
        for suffix in reversed(subtitles.SUFFIXES):  # WebVTT wins, as it may time each word.
            found |= {
                t: p for t, p in self._beside(name, suffix) if not t or _LANGUAGE.fullmatch(t)
            }
        chosen = [found[tag] for tag in (language, "") if tag in found][:1]
        notes = [path for tag, path in self._beside(name, ".json") if tag in ("", "info")]
        others = [] if language else list(found.values())
        return Video(self.path / name, tuple(chosen or others), next(iter(notes), None))


@dataclass(frozen=True)
class Video:
    path: Path
    subtitles: tuple[Path, ...]
    """Lists the subtitle files. There are several only if it is unclear which one is meant."""
    notes: Path | None

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.subtitles, *filter(None, [self.notes])]

    def words(self, reading: Reading | None = None, remarks: Remarks | None = None) -> list[Word]:
        if not self.subtitles:
            raise Unusable(f"has no subtitles: {self.path.stem}.vtt or .srt should lie beside it")
        if len(self.subtitles) > 1:
            names = ", ".join(each.name for each in self.subtitles)
            raise Unusable(f"has several subtitles ({names}), and no `language` is set")
        return subtitles.read_words(self.subtitles[0], reading, remarks)

    def _noted(self, remarks: Remarks | None = None) -> dict[str, Any]:
        if not self.notes:
            return {}
        try:
            # Downloaders write UTF-8 here, whatever encoding the subtitles are said to have.
            encoding = (remarks or Remarks()).encoding(self.notes, None)
            notes = json.loads(self.notes.read_text(encoding))
        except (OSError, ValueError, RecursionError) as error:
            raise Unusable(f"has a damaged {self.notes.name}: {error}") from None
        return notes if isinstance(notes, dict) else {}

    def marks(self) -> list[str]:
        """Returns what copies of the file share, and what downloads from one address do."""
        try:
            with self.path.open("rb") as file:
                digest = hashlib.sha256(file.read(_HASHED_BYTES))
                size = file.seek(0, 2)
                file.seek(max(0, size - _HASHED_BYTES))
                digest.update(file.read())
        except OSError as error:
            raise Unusable(f"cannot be read: {error.strerror}") from None
        try:
            notes = self._noted()
        except Unusable:  # Questions do not need the file, and `metadata` reports it for the rest.
            notes = {}
        download = (
            [f"{notes['extractor']} {notes['id']}"] if {"extractor", "id"} <= {*notes} else []
        )
        return [f"{size} {digest.hexdigest()[:24]}", *download]

    def metadata(self, remarks: Remarks | None = None) -> dict[str, str]:
        """Returns any title, description and tags from the JSON file, such as yt-dlp writes."""
        notes = self._noted(remarks)
        fields = {key: notes.get(key) for key in METADATA}
        return {
            key: (", ".join(map(str, each)) if isinstance(each, list) else str(each))[
                :_LONGEST_FIELD
            ]
            for key, each in fields.items()
            if each
        }
