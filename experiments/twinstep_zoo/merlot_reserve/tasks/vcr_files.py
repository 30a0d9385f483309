"""Reads VCR as it is downloaded: `train.jsonl` and so on, and the folder `vcr1images`."""

import functools
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.caching import IndexBuilder, on_all_cores
from twinstep.files import encoding_of
from twinstep.images import Damaged
from twinstep_zoo.merlot_reserve.tasks import pictures, vcr_tags
from twinstep_zoo.merlot_reserve.tasks.listed import Listed, Prepared, Row, require, whole_number
from twinstep_zoo.merlot_reserve.tasks.questions import VCR_CHOICES, VcrQuestion
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Vocabulary

PICTURES = "vcr1images"
_MOST_PIXELS = 10**6
"""Limits a box's coordinates."""


class VcrFiles(Listed[VcrQuestion]):
    fields = "annot_id", "img_fn", "metadata_fn", "question", "answer_choices", "rationale_choices"
    label_fields = "answer_label", "rationale_label"

    @functools.cached_property
    def folder(self) -> Path:
        # Unpacking the archive into a folder of its own name nests the pictures.
        for folder in (self.root / PICTURES / PICTURES, self.root / PICTURES):
            if folder.is_dir():
                return folder
        raise UsageError(f"{self.root} lacks the folder {PICTURES}. Unpack {PICTURES}.zip there.")

    def texts(self) -> Iterator[str]:
        for row in map(self.row, range(len(self))):
            yield from [row["question"], *row["answers"], *row["rationales"]]

    def _checked(self, values: Row) -> tuple[str, Row]:
        rules = {f"`{n}`, a text": isinstance(values[n], str) for n in self.fields[:3]}
        rules["`question`, a list of words and tags"] = _is_sentence(values["question"])
        for name in self.fields[4:]:
            rules[f"`{name}`, {VCR_CHOICES} lists of words and tags"] = (
                isinstance(choices := values[name], list)
                and len(choices) == VCR_CHOICES
                and all(map(_is_sentence, choices))
            )
        require(rules)
        labels = [whole_number(values, n, VCR_CHOICES) for n in self.label_fields if n in values]
        files = [values[name].replace("\\", "/") for name in ("img_fn", "metadata_fn")]
        sentences = [values["question"], *values["answer_choices"], *values["rationale_choices"]]
        row = {"id": values["annot_id"], "sentences": sentences, "labels": labels}
        return json.dumps(files), row

    def _prepared(self, about: dict[str, list[str]], builder: IndexBuilder) -> Iterable[Prepared]:
        vcr_tags.detokenizer()
        paths = {subject: [self.folder / name for name in json.loads(subject)] for subject in about}
        for folder in {path.parent for both in paths.values() for path in both}:
            builder.watch(folder)
        builder.meter.total, work = len(about), functools.partial(_about_picture, self.folder)
        results = on_all_cores(work, list(about.items()), lambda _: builder.meter.advance())
        for both, result in zip(paths.values(), results, strict=True):
            # Watching every file would slow each start, and pictures are read anew anyway.
            for path in both if result["problems"] else ():
                builder.watch(path)
        return results

    def _question(self, row: Row, vocabulary: Vocabulary) -> VcrQuestion:
        picture = pictures.shrunk(pictures.opened(self.folder / row["picture"]))
        for name, box in row["boxes"]:
            vcr_tags.draw(picture, name, [each * picture.width / row["width"] for each in box])
        question, answers, labels = row["question"], row["answers"], tuple(row["labels"])
        everything = " ".join([question, *answers, *row["rationales"]])
        encode = vocabulary.encode
        return VcrQuestion(
            id=row["id"],
            picture=picture,
            may_mirror="left" not in everything and "right" not in everything,
            query=encode(question),
            answers=[encode(each) for each in answers],
            rationale_queries={
                stated: encode(f"{question} Answer: {answers[stated]}")
                for stated in labels[:1] or range(VCR_CHOICES)
            },
            rationales=[encode(each) for each in row["rationales"]],
            labels=labels or None,
        )


def _is_sentence(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(word, str) or (isinstance(word, list) and all(type(n) is int for n in word))
        for word in value
    )


def _about_picture(folder: Path, asked: tuple[str, list[str]]) -> Prepared:
    (picture, metadata), rows = json.loads(asked[0]), list(map(json.loads, asked[1]))
    try:
        pictures.opened(folder / picture)
        kinds, boxes, width = _objects(folder / metadata)
    except Damaged as error:
        return {"rows": [], "problems": [(row["line"], str(error)) for row in rows]}
    prepared: Prepared = {"rows": [], "problems": []}
    names, unique = (
        vcr_tags.names_of(kinds),
        {n for n, k in enumerate(kinds) if kinds.count(k) == 1},
    )
    for row in rows:
        named = vcr_tags.named_in(sentences := row.pop("sentences"))
        if unknown := named.difference(range(len(kinds))):
            problem = (
                f"tags object {min(unknown)}, but {folder / metadata} has {len(kinds)} objects"
            )
            prepared["problems"].append((row["line"], problem))
            continue
        question, *choices = (vcr_tags.as_text(each, names) for each in sentences)
        row |= {
            "question": question,
            "answers": choices[:VCR_CHOICES],
            "rationales": choices[VCR_CHOICES:],
            "picture": picture,
            "width": width,
            "boxes": [(names[n], boxes[n]) for n in sorted(named | unique)],
        }
        prepared["rows"].append(json.dumps(row))
    return prepared


def _objects(path: Path) -> tuple[list[str], list[list[float]], float]:
    """Returns the objects' kinds and boxes, and the picture's width in the boxes' units."""
    content = pictures.content_of(path)
    try:
        metadata = json.loads(content.decode(encoding_of(io.BytesIO(content))))
        kinds, width = list(metadata["names"]), float(metadata["width"])
        boxes = [[float(box[n]) for n in range(4)] for box in metadata["boxes"]]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise Damaged(
            f"needs {path}, which is not JSON with `names`, `boxes` and `width` "
            f"({type(error).__name__}: {error})"
        ) from None
    require(
        {
            f"a text for each of the `names` in {path}": all(type(k) is str for k in kinds),
            f"one of the `boxes` for each of the `names` in {path}": len(boxes) == len(kinds),
            f"`width` and `boxes` in pixels in {path}": 1 <= width < _MOST_PIXELS
            and all(abs(each) < _MOST_PIXELS for box in boxes for each in box),
        }
    )
    return kinds, boxes, width
