"""Finds videos, and the subtitles and descriptions that lie beside them."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinstep.files import normalised_name, visible_entries
from twinstep_zoo.merlot_reserve.data import media, subtitles
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable, Word

METADATA = ("title", "description", "tags")
_LONGEST_FIELD = 8000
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

    def words(self) -> list[Word]:
        if not self.subtitles:
            raise Unusable(f"has no subtitles: {self.path.stem}.vtt or .srt should lie beside it")
        if len(self.subtitles) > 1:
            names = ", ".join(each.name for each in self.subtitles)
            raise Unusable(f"has several subtitles ({names}), and no `language` is set")
        return subtitles.read_words(self.subtitles[0])

    def metadata(self) -> dict[str, str]:
        """Returns any title, description and tags from the JSON file, such as yt-dlp writes."""
        if not self.notes:
            return {}
        try:
            notes = json.loads(self.notes.read_bytes())
        except (OSError, ValueError) as error:
            raise Unusable(f"has a damaged {self.notes.name}: {error}") from None
        fields = {key: notes.get(key) for key in METADATA} if isinstance(notes, dict) else {}
        return {
            key: (", ".join(map(str, each)) if isinstance(each, list) else str(each))[
                :_LONGEST_FIELD
            ]
            for key, each in fields.items()
            if each
        }
