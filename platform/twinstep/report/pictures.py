"""Embeds as many of the pictures in `media/STEP/` as fit in a report."""

import base64
import io
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from twinstep import terminal
from twinstep.runs.folder import RunFolder

_ROOM, _LARGEST_FILE, _LONGEST_SIDE = 3 * 2**20, 300_000, 1280

Gallery = dict[str, list[tuple[int, str]]]
"""Holds the steps and the pictures of each name, with the pictures as `data:` URLs."""


def gather_pictures(runs: Sequence[RunFolder]) -> tuple[list[Gallery], int]:
    """Returns each run's pictures, and the number that are left out.

    Every series gets its newest picture before any gets a second.
    """
    queues = [
        [(number, path) for path in _most_telling_first(paths)]
        for number, run in enumerate(runs)
        for paths in _series(run)
    ]
    wanted = [each for turn in itertools.zip_longest(*queues) for each in turn if each]
    galleries: list[Gallery] = [defaultdict(list) for _ in runs]
    room, taken = _ROOM, 0
    for number, path in wanted:
        if not (url := _as_url(path)):
            continue
        if (room := room - len(url)) < 0:
            break
        galleries[number][path.stem].append((int(path.parent.name), url))
        taken += 1
    ordered = [{name: sorted(each) for name, each in gallery.items()} for gallery in galleries]
    return ordered, len(wanted) - taken


def _series(run: RunFolder) -> list[list[Path]]:
    paths = [path for path in run.path.glob("media/*/*.png") if path.parent.name.isdecimal()]
    named = defaultdict(list)
    for path in sorted(paths, key=lambda path: (path.stem, int(path.parent.name))):
        named[path.stem].append(path)
    return list(named.values())


def _most_telling_first(paths: Sequence[Path]) -> Iterator[Path]:
    """Yields the last, the first, and then the middle of each gap in turn."""
    yield from dict.fromkeys([paths[-1], paths[0]])
    gaps = deque([(0, len(paths) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield paths[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]


def _as_url(path: Path) -> str | None:
    try:
        data, kind = path.read_bytes(), "png"
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.load()
            if len(data) > _LARGEST_FILE:
                image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
                image.convert("RGB").save(smaller := io.BytesIO(), "JPEG", quality=85)
                data, kind = smaller.getvalue(), "jpeg"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        terminal.warn(f"{terminal.pasteable(path)} is not a readable picture, and is left out.")
        return None
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
