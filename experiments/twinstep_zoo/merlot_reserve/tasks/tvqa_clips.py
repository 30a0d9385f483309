"""Finds a TVQA clip's frames, sound and subtitles, and prepares the questions about it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from twinstep import files
from twinstep.datasets import stable_hash
from twinstep.images import Damaged
from twinstep_zoo.merlot_reserve.data import cues
from twinstep_zoo.merlot_reserve.data.remarks import Remarks
from twinstep_zoo.merlot_reserve.tasks import pictures, tvqa_segments
from twinstep_zoo.merlot_reserve.tasks.listed import LAYOUT, Prepared, Row
from twinstep_zoo.merlot_reserve.tasks.tvqa_segments import RATE, TICKS

_FRAME = re.compile(r"(\d+)\.(jpe?g|png)", re.IGNORECASE)
_KINDS = {".srt": "subtitles"} | dict.fromkeys((".mp3", ".wav", ".flac", ".ogg", ".m4a"), "sound")
_LACKS = {
    "frames": "a folder of frames, such as frames_hq/SHOW_frames/{}/00001.jpg",
    "sound": "the sound, such as audios/SHOW/SHOW_audios/{}.mp3",
    "subtitles": "the subtitles, such as tvqa_subtitles/{}.srt",
}
_PREFERRED = {"frames_hq", "bbt_new"}
"""Names the folders that the original read, where the download has a clip twice."""
_LATE = "interval(s) after the clip's last frame, whose questions are asked without them"
_DEEPEST = 6
_SPARE_SECONDS = 2


@dataclass(frozen=True)
class Clip:
    name: str
    paths: dict[str, Path]
    """Holds the `frames`, the `sound` and the `subtitles`, if they were found."""
    rows: list[str]

    @property
    def is_whole(self) -> bool:
        return len(self.paths) == len(_LACKS)


def find(root: Path, names: Collection[str], folders: list[Path]) -> dict[str, dict[str, Path]]:
    """Finds the clips' files by name, wherever the archives were unpacked below `root`.

    The folders that were searched are added to `folders`.
    """
    found: dict[str, dict[str, Path]] = {name: {} for name in names}
    candidates = [each for each in _below(root, _DEEPEST, folders) if each[0] in found]
    for name, kind, path in sorted(candidates, key=lambda each: _rank(each[2].relative_to(root))):
        found[name].setdefault(kind, path)
    return found


def _rank(path: Path) -> tuple[bool, int, Path]:
    return _PREFERRED.isdisjoint(path.parts), len(path.parts), path


def _below(folder: Path, depth: int, folders: list[Path]) -> Iterator[tuple[str, str, Path]]:
    entries = []
    for entry in files.visible_entries(folder):
        if depth < _DEEPEST and _FRAME.fullmatch(entry.name):  # There are millions, so one tells.
            yield folder.name, "frames", folder
            return
        entries.append(entry)
    folders.append(folder)
    for entry in entries:
        if kind := _KINDS.get((path := Path(entry.path)).suffix.lower()):
            yield path.stem, kind, path
        elif depth and entry.is_dir():
            yield from _below(path, depth - 1, folders)


def prepare(root: Path, store: Path, encoding: str | None, clip: Clip) -> Prepared:
    """Returns the rows about a clip, and writes their spectrograms to a file in `store`."""
    rows, remarks = list(map(json.loads, clip.rows)), Remarks()
    try:
        if lacking := [text for kind, text in _LACKS.items() if kind not in clip.paths]:
            wanted = ", and ".join(each.format(clip.name) for each in lacking)
            raise Damaged(f"needs, below {root}, {wanted}")
        frames = _frames_in(clip.paths["frames"])
        said = _cues(clip.paths["subtitles"], encoding, remarks)
        waveform, lost = tvqa_segments.waveform_of(sound := clip.paths["sound"])
    except Damaged as error:
        return {"rows": [], "problems": [(row["line"], str(error)) for row in rows]}
    remarks.skipped += [("packet(s) of sound that cannot be decoded", sound.name)] * lost
    if len(waveform) / RATE < max(frames) / TICKS - _SPARE_SECONDS:
        remarks.skipped.append(("end(s) of sound that stops early, which are silent", sound.name))
    prepared: Prepared = {"rows": [], "problems": [], "remarks": vars(remarks)}
    status, content, checked = sound.stat(), bytearray(), set[str]()
    identity = LAYOUT, sound.absolute(), status.st_size, status.st_mtime_ns, max(frames), clip.rows
    prepared["file"] = f"{stable_hash(*identity, sorted(frames)):016x}.jpegs"
    for row in rows:
        segments = tvqa_segments.around(interval := row.pop("interval"), max(frames))
        if interval and interval[0] > max(frames) / TICKS:
            remarks.skipped.append((_LATE, f"qid {int(row['id'])} in {clip.name}"))
        names = [frames.get(n, f"{n:05d}.jpg") for n in segments.frames(max(frames))]
        spectrograms, magic = segments.spectrograms(waveform)
        where: Row = {"spectrograms": prepared["file"], "offset": len(content), "magic": magic}
        where |= {"sizes": list(map(len, spectrograms))}
        content += b"".join(spectrograms)
        try:
            for name in sorted(set(names) - checked):
                pictures.opened(clip.paths["frames"] / name)
                checked.add(name)
        except Damaged as error:
            prepared["problems"].append((row["line"], str(error)))
            continue
        where["frames"] = str(clip.paths["frames"].relative_to(root))
        row |= {"located": segments.located, "subtitles": segments.subtitles(said), "frames": names}
        prepared["rows"].append(json.dumps(row | {"files": where}))
    _write(store / prepared["file"], content)
    return prepared


def _frames_in(folder: Path) -> dict[int, str]:
    matches = (_FRAME.fullmatch(entry.name) for entry in files.visible_entries(folder))
    return {int(each[1]): each[0] for each in matches if each}


def _cues(path: Path, encoding: str | None, remarks: Remarks) -> list[cues.Cue]:
    """Returns the cues with their speakers' names, which the questions refer to."""
    from ftfy import fix_text

    try:
        text = fix_text(pictures.content_of(path).decode(remarks.encoding(path, encoding)))
    except UnicodeError as error:
        raise Damaged(f"needs {path}, whose encoding dataset.encoding must name: {error}") from None
    found = list(cues.parse(text.split("\n")))
    odd = [each for each in found if isinstance(each, cues.OddCue)]
    if 2 * len(odd) > len(found):
        raise Damaged(f"needs {path}, most of whose cues {odd[0].fault}, as at line {odd[0].line}")
    if text.strip() and not found:
        raise Damaged(f"needs {path}, which holds text but no cue")
    if not found:
        remarks.skipped.append(("empty file(s) of subtitles, whose clips have no words", path.name))
    remarks.skipped += [(f"cue(s) that {fault}", f"{path.name} line {n}") for n, fault in odd]
    return [each for each in found if isinstance(each, cues.Cue)]


def _write(path: Path, content: bytes | bytearray) -> None:
    with files.replacing(path) as partial:
        partial.write_bytes(content)
