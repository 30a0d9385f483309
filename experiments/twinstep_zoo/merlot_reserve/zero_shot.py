"""Implements `predict -o FILE.csv`, which scores how well labels fill a prompt's MASK."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import Predictor, UsageError, terminal
from twinstep.files import walk
from twinstep.settings import Amount, Count, SettingError
from twinstep_zoo.merlot_reserve import reports
from twinstep_zoo.merlot_reserve.data.remarks import Account, Remarks
from twinstep_zoo.merlot_reserve.data.segments import Segment
from twinstep_zoo.merlot_reserve.data.siblings import Folder, is_video
from twinstep_zoo.merlot_reserve.examples import prompts
from twinstep_zoo.merlot_reserve.examples.pretraining import padded_spans
from twinstep_zoo.merlot_reserve.examples.records import stacked
from twinstep_zoo.merlot_reserve.examples.routing import route_prompts
from twinstep_zoo.merlot_reserve.examples.streams import Piece
from twinstep_zoo.merlot_reserve.examples.vocabulary import tokenizer_of_weights
from twinstep_zoo.merlot_reserve.settings import CLIPS, Pretraining, Reads
from twinstep_zoo.merlot_reserve.tokens import MASK, Tokenizer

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

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        first, *others = (tokenizer.encode(each.strip()) for each in _MASK.split(self.prompt))
        return first + [token for text in others for token in (MASK, *text)]


def predict(
    s: Pretraining, ask: Ask, predictor: Predictor, inputs: Sequence[str], output: Path
) -> None:
    if ask.language and ask.reads != "subtitles":
        raise UsageError("model.ask.language has no effect without model.ask.reads=subtitles.")
    videos, labels = _videos_and_labels(inputs)
    facts, tokenizer = {**predictor.facts, "language": ask.language}, tokenizer_of(s, predictor)
    vectors = predictor.call("labels", {"text_spans": spans_of(s, labels, tokenizer)})["vectors"]
    masks, rows = ask.tokens(tokenizer).count(MASK), []
    for path in videos:
        segments = reports.watched(path, ask.start, facts, s.group_segments, ask.reads)
        if (asked := len(segments) - 1 if ask.segment is None else ask.segment) >= len(segments):
            raise UsageError(
                f"model.ask.segment={asked}, but {path} gives segments 0 to {len(segments) - 1}."
            )
        example = prompts.as_columns([sequence(s, ask, segments, asked, tokenizer)])
        batch = stacked([example | prompts.sights_and_sounds(s, segments, s.group_segments)])
        queries = predictor.call("queries", route_prompts(s, batch, masks))["vectors"][0]
        for mask, logits in enumerate(LOGIT_SCALE * queries @ vectors.T):
            rows += [[str(path), mask, *row] for row in reports.ranked(labels, logits)]
    reports.write(predictor, output, ["video", "mask", "label"], rows)


def tokenizer_of(s: Pretraining, predictor: Predictor) -> Tokenizer:
    if s.tokenizer and "tokenizer" in predictor.facts:
        terminal.warn("model.tokenizer has no effect, since the model holds its own tokenizer.")
    return tokenizer_of_weights(s, predictor.facts)


def sequence(
    s: Pretraining, ask: Ask, segments: Sequence[Segment], asked: int, tokenizer: Tokenizer
) -> np.ndarray:
    """Lays out the segments' sound or subtitles, with the prompt in the place of one segment's."""
    prompt, pieces = Piece(ask.tokens(tokenizer), CLIPS * asked), []
    for n, each in enumerate(segments):
        if n == asked:
            pieces.append(prompt)
        elif ask.reads != "frames":
            pieces += prompts.content(s, each, n, ask.reads, tokenizer)
    return prompts.fitted(s, pieces, prompt, "model.ask.prompt")


def is_text(word: str) -> bool:
    """Says whether an input stands for itself, and not for videos or for the lines of a file."""
    # `os.path` also takes a word that is no valid path.
    is_folder = "/" in word and os.path.isdir(word)  # noqa: PTH112
    return not (is_video(word) or is_folder or word.lower().endswith(".txt"))


def videos_and_texts(inputs: Sequence[str]) -> tuple[list[Path], list[str]]:
    videos, texts = [], []
    for word in inputs:
        if is_text(word):
            texts.append(word)
        elif is_video(word):
            videos.append(Path(word))
        elif Path(word).is_dir():
            videos += _videos_in(Path(word))
        else:
            texts += _lines(Path(word))
    return videos, list(filter(None, (" ".join(each.split()) for each in texts)))


def _videos_and_labels(inputs: Sequence[str]) -> tuple[list[Path], list[str]]:
    videos, texts = videos_and_texts(inputs)
    labels = list(dict.fromkeys(texts))
    if not videos or len(labels) < 2:
        raise UsageError(
            f"Found {len(videos)} video(s) and {len(labels)} label(s). Name videos, or folders as "
            "in clips/, and at least two labels, as words or as the lines of a .txt file. For "
            "embeddings, which need no labels, end -o in .npz."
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
        raise UsageError(f"The texts in {path} cannot be read: {error}") from None
    remarks.report(path.parent)
    return text.splitlines()


def spans_of(s: Pretraining, labels: Sequence[str], tokenizer: Tokenizer) -> np.ndarray:
    spans = [tokenizer.encode(label) for label in labels]
    for label, span in zip(labels, spans, strict=True):
        if len(span) > s.text_span_length:
            raise UsageError(
                f"The text {label[:200]!r} takes {len(span)} tokens, more than "
                f"model.text_span_length={s.text_span_length}. Shorten it, or raise that."
            )
    return padded_spans(s, spans)
