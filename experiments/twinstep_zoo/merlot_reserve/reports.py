"""Reads a video and writes the table of ranked candidates, for both kinds of `predict`."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Facts, Predictor, UsageError, files, terminal
from twinstep.files import spreadsheet_text
from twinstep_zoo.merlot_reserve.data.questions import watch
from twinstep_zoo.merlot_reserve.data.segments import Format, Segment
from twinstep_zoo.merlot_reserve.data.siblings import Folder
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable
from twinstep_zoo.merlot_reserve.settings import Reads


def watched(path: Path, start: float, facts: Facts, most: int, reads: Reads) -> list[Segment]:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    form = Format(facts["segment_seconds"], tuple(facts["frame_size"]))
    video = Folder.listed(path.parent).video(path.name, facts.get("language"))
    try:
        return [segment for _, segment in watch(video, [start], most, reads, form)]
    except Unusable as error:
        raise UsageError(f"{path} {error}.") from None


def ranked(candidates: Sequence[str], logits: np.ndarray) -> list[list[Any]]:
    """Returns a row of candidate, rank, probability and logit for each, the likeliest first."""
    chances = np.exp(logits - np.logaddexp.reduce(logits))
    return [
        [candidates[n], rank, round(float(chances[n]), 6), round(float(logits[n]), 4)]
        for rank, n in enumerate(np.argsort(-logits, kind="stable"), 1)
    ]


def require_csv(output: Path) -> None:
    if output.suffix.lower() != ".csv":
        raise UsageError(f"-o {output.name} should end in .csv.")


def write(predictor: Predictor, output: Path, header: list[str], rows: list[list[Any]]) -> None:
    table = csv.writer(text := io.StringIO())
    table.writerow([*header, "rank", "probability", "logit"])
    table.writerows([spreadsheet_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    if predictor.writes:
        files.write_text(output, text.getvalue())
    terminal.say(f"Wrote {len(rows)} scores to {terminal.pasteable(output)}")
