"""Writes the codes and embeddings of pictures, and the embeddings of texts, to an .npz file."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twinstep import Batch, Predictor, UsageError, terminal
from twinstep_zoo import bpe
from twinstep_zoo.archives import Writer, writing
from twinstep_zoo.unitok.captions import check_vocabulary
from twinstep_zoo.unitok.prediction.pictures import batched, read_pictures
from twinstep_zoo.unitok.settings import Settings, TextTower
from twinstep_zoo.unitok.texts import TextFile

_TEXTS_AT_ONCE = 256


def write_arrays(
    settings: Settings,
    predictor: Predictor,
    paths: Sequence[Path],
    texts: Sequence[TextFile],
    output: Path,
) -> None:
    if output.is_dir():
        raise UsageError(f"-o {output} is a folder. Name a file.")
    if texts:
        check_vocabulary(settings.text)
    batches = itertools.chain(
        _of_pictures(settings, predictor, paths), _of_texts(settings.text, predictor, texts)
    )
    numbers = itertools.count() if settings.prediction.size == "own" else None
    with writing(output) if predictor.writes else contextlib.nullcontext() as writer:
        for batch in batches:
            if writer:
                _store(writer, batch, numbers)
        if writer and paths:
            writer.put("paths", np.array([str(path) for path in paths]))
    parts = [f"the codes and embeddings of {len(paths)} picture(s)"] * bool(paths)
    parts += [f"the embeddings of {sum(each.count for each in texts)} text(s)"] * bool(texts)
    terminal.say(f"Wrote {' and '.join(parts)} to {terminal.pasteable(output)}")


def _store(writer: Writer, batch: Batch, numbers: Iterator[int] | None) -> None:
    """Appends a batch. With `numbers`, each picture's codes are an array of their own."""
    for name, rows in batch.items():
        if name == "codes" and numbers:
            for codes in rows:
                writer.put(f"codes_{next(numbers)}", codes)
        else:
            writer.extend(name, rows)


def _of_pictures(
    settings: Settings, predictor: Predictor, paths: Sequence[Path]
) -> Iterator[Batch]:
    for images in read_pictures(paths, settings.prediction, predictor.facts):
        found = predictor.call("embed_image", {"image": images})
        yield {
            "codes": found["indices"].astype(np.int32),
            "sizes": np.full((len(images), 2), images.shape[1:3], np.int32),
            "image_embeddings": found["image_features"],
        }


def _of_texts(tower: TextTower, predictor: Predictor, files: Sequence[TextFile]) -> Iterator[Batch]:
    longest, room, cut = max((each.longest for each in files), default=0), tower.context - 2, 0
    for texts in batched(itertools.chain(*files), _TEXTS_AT_ONCE):
        cut += sum(len(bpe.pieces(each, tower.vocabulary)) > room for each in texts)
        ids = bpe.encode(texts, tower.context, tower.vocabulary)
        yield {
            "texts": np.array(texts, f"U{longest}"),
            "text_embeddings": predictor.call("embed_text", {"text": ids})["text_features"],
        }
    if cut:
        terminal.warn(f"{cut:,} text(s) were cut to the {room} tokens that the model reads.")
