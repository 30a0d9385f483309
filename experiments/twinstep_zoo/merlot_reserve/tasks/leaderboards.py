"""Writes the files that the leaderboards take. Each is complete, or is not written at all."""

import contextlib
import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError, files, terminal
from twinstep_zoo.merlot_reserve.tasks.questions import TVQA_CHOICES, VCR_CHOICES

VARIANTS = {"text": "subtitles", "audio": "audio", "joint": "subtitles and audio"}
"""Maps TVQA's three submissions to what they are given beside the frames."""
TVQA_FILES = {"val": "prediction_val.json", "test": "prediction_test_public.json"}
_SIZES = {("vcr", "test"): 25263, ("tvqa", "val"): 15253, ("tvqa", "test"): 7623}

Answers = Mapping[str, np.ndarray]
"""Holds each question's probabilities, (group, choice), by its id."""


@dataclass(frozen=True)
class Entry:
    """Describes a submission to TVQA's leaderboard, for its `meta.json`."""

    model_name: str = "MERLOT Reserve"
    """Names the model. What each variant is given follows in parentheses."""
    author: str = "Anonymous"
    """Names the authors."""
    institution: str = "Anonymous"
    """Names their institution."""
    description: str | None = None
    """Describes the model. By default it says what each variant is given."""
    paper_link: str = ""
    """Gives the paper's address."""
    code_link: str = ""
    """Gives the code's address."""
    show_on_leaderboard: bool = True
    """Lets the leaderboard publish the result."""

    def meta(self, given: str, is_ensemble: bool) -> dict[str, Any]:
        return vars(self) | {
            "model_name": f"{self.model_name} ({given})",
            "description": self.description or f"{self.model_name}, given {given}",
            "is_ensemble": is_ensemble,
            "with_ts": True,  # The annotated interval chooses the segments.
        }


def compare_size(task: str, split: str, count: int) -> None:
    """Warns of a split that is not the published one, as a file that was cut short is not."""
    if count != (size := _SIZES[task, split]):
        terminal.warn(
            f"The leaderboard expects the {size:,} {split} questions of {task.upper()}, and there "
            f"are {count:,} here."
        )


def check_output(output: Path, is_folder: bool) -> None:
    if output.exists() and output.is_dir() != is_folder:
        kinds = "file", "folder"
        raise UsageError(f"-o {output} is a {kinds[not is_folder]}. Name a {kinds[is_folder]}.")


def write_vcr(output: Path, answers: Answers) -> None:
    """Takes five groups: the answers, and the rationales given each answer."""
    choices = range(VCR_CHOICES)
    header = ["annot_id", *(f"answer_{j}" for j in choices)]
    header += [f"rationale_conditioned_on_a{i}_{j}" for i in choices for j in choices]
    names = sorted(answers, key=lambda name: [*map(int, re.findall(r"\d+", name))])
    _write_table(output, header, ([name, *answers[name].ravel()] for name in names))


def by_variant(probabilities: np.ndarray) -> np.ndarray:
    """Adds the joint probabilities to TVQA's two groups, in the order of `VARIANTS`."""
    return np.stack([*probabilities, probabilities.mean(0)])


def write_tvqa_table(output: Path, answers: Answers) -> None:
    header = ["qid", *VARIANTS, *(f"{each}_{j}" for each in VARIANTS for j in range(TVQA_CHOICES))]
    three = {name: by_variant(each) for name, each in answers.items()}
    rows = ([name, *each.argmax(1), *each.ravel()] for name, each in three.items())
    _write_table(output, header, rows)


def write_tvqa(
    folder: Path, splits: Mapping[str, Answers], entry: Entry, is_ensemble: bool
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:  # No file is replaced until all are written.
        for number, (variant, given) in enumerate(VARIANTS.items()):
            partial = stack.enter_context(files.replacing(folder / f"{variant}.zip"))
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
                for split, answers in splits.items():
                    chosen = {n: int(by_variant(p)[number].argmax()) for n, p in answers.items()}
                    archive.writestr(TVQA_FILES[split], json.dumps(chosen))
                archive.writestr("meta.json", json.dumps(entry.meta(given, is_ensemble)))


def _write_table(output: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(header)
    table.writerows([files.spreadsheet_text(name), *map(str, rest)] for name, *rest in rows)
    files.write_text(output, text.getvalue())
