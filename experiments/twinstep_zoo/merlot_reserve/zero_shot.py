"""Implements `predict` for a pretrained model: it scores how well labels fill a prompt's MASK."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Predictor, UsageError
from twinstep.files import walk
from twinstep.settings import Amount, Count, SettingError
from twinstep_zoo.merlot_reserve import reports, tokens
from twinstep_zoo.merlot_reserve.data.remarks import Account, Remarks
from twinstep_zoo.merlot_reserve.data.siblings import Folder, is_video
from twinstep_zoo.merlot_reserve.examples import prompts
from twinstep_zoo.merlot_reserve.examples.records import padded_spans, stacked
from twinstep_zoo.merlot_reserve.examples.routing import route_prompts
from twinstep_zoo.merlot_reserve.examples.streams import Piece
from twinstep_zoo.merlot_reserve.settings import CLIPS, Pretraining, Reads

LOGIT_SCALE = 100
_MASK = re.compile(r"<\|?MASK\|?>")


@dataclass(frozen=True, kw_only=True)
class Ask:
    prompt: str = "<MASK>"
    """Gives the text, with one or more `<MASK>` for the labels to fill."""
    segment: Count | None = None
    """Chooses the segment whose sound or subtitles the prompt replaces. The default is the last."""
    start: Amount = 0.0
    """Sets the time at which the first segment starts, in seconds."""
    reads: Reads = "sound"
    """Chooses what the other segments give beside their frames. `frames` adds nothing."""
    language: str | None = None
    """Chooses among several subtitle files named like `talk.LANGUAGE.vtt`."""

    def __post_init__(self) -> None:
        if not _MASK.search(self.prompt):
            raise SettingError(f"prompt={self.prompt!r} has no <MASK> for the labels to fill.")
        if self.language and self.reads != "subtitles":
            raise SettingError("language has no effect without model.ask.reads=subtitles.")


def predict(
    s: Pretraining, ask: Ask, predictor: Predictor, inputs: Sequence[str], output: Path
) -> None:
    reports.require_csv(output)
    videos, labels = _videos_and_labels(inputs)
    facts = {**predictor.facts, "language": ask.language}
    tokenizer = tokens.of_facts(facts, "The model")
    vectors = predictor.call("labels", {"text_spans": _spans(s, labels, tokenizer)})["vectors"]
    first, *others = (tokenizer.encode(each.strip()) for each in _MASK.split(ask.prompt))
    ids = first + [token for text in others for token in (tokens.MASK, *text)]
    rows = []
    for path in videos:
        segments = reports.watched(path, ask.start, facts, s.group_segments, ask.reads)
        if (asked := len(segments) - 1 if ask.segment is None else ask.segment) >= len(segments):
            raise UsageError(
                f"model.ask.segment={asked}, but {path} gives segments 0 to {len(segments) - 1}."
            )
        prompt, pieces = Piece(ids, CLIPS * asked), []
        for n, each in enumerate(segments):
            pieces += [prompt] if n == asked else prompts.content(s, each, n, ask.reads, tokenizer)
        example = prompts.as_columns([prompts.fitted(s, pieces, prompt, "model.ask.prompt")])
        batch = stacked([example | prompts.sights_and_sounds(s, segments, s.group_segments)])
        queries = predictor.call("queries", route_prompts(s, batch, len(others)))["vectors"][0]
        for mask, logits in enumerate(LOGIT_SCALE * queries @ vectors.T):
            rows += [[str(path), mask, *row] for row in reports.ranked(labels, logits)]
    reports.write(predictor, output, ["video", "mask", "label"], rows)


def _videos_and_labels(inputs: Sequence[str]) -> tuple[list[Path], list[str]]:
    videos, labels = [], []
    for word in inputs:
        if is_video(word):
            videos.append(Path(word))
        elif "/" in word and os.path.isdir(word):  # noqa: PTH112  (a label may be no valid path)
            videos += _videos_in(Path(word))
        else:
            labels += _lines(Path(word)) if word.lower().endswith(".txt") else [word]
    labels = list(dict.fromkeys(filter(None, (" ".join(each.split()) for each in labels))))
    if not videos or len(labels) < 2:
        raise UsageError(
            f"Found {len(videos)} video(s) and {len(labels)} label(s). Name videos, or folders as "
            "in clips/, and at least two labels, as words or as the lines of a .txt file."
        )
    return videos, labels


def _videos_in(root: Path) -> list[Path]:
    videos, account = [], Account()
    for prefix, listing in walk(root):
        folder = Folder(root / prefix, listing.files)
        found = [folder.video(name) for name in listing.files if is_video(name)]
        videos += [each.path for each in found]
        for what, name in folder.unused(found):
            account.skipped.add(what, prefix + name)
    account.report(root)
    return videos


def _lines(path: Path) -> list[str]:
    remarks = Remarks()
    try:
        text = path.read_text(remarks.encoding(path, None))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The labels in {path} cannot be read: {error}") from None
    remarks.report(path.parent)
    return text.splitlines()


def _spans(s: Pretraining, labels: list[str], tokenizer: tokens.Tokenizer) -> np.ndarray:
    spans = [tokenizer.encode(label) for label in labels]
    for label, span in zip(labels, spans, strict=True):
        if len(span) > s.text_span_length:
            raise UsageError(
                f"The label {label!r} takes {len(span)} tokens, more than "
                f"model.text_span_length={s.text_span_length}. Shorten it, or raise that."
            )
    return padded_spans(s, spans)
