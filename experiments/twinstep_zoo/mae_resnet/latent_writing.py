"""Implements `model.write_latents`, which keeps the cache of latents in the original's layout."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Data, Source, UsageError, files, terminal
from twinstep.caching import Meter, locked, own_share
from twinstep.errors import RunError
from twinstep.images import ImageSource, Store
from twinstep_zoo.mae_resnet.encoding import AT_ONCE, Encoder, chunks_of
from twinstep_zoo.mae_resnet.latent_files import RECORD, SUFFIX, LatentFiles, write_pair


def written_latents(root: Path, data: Data, encoder: Encoder) -> Data:
    """Writes the files that the cache in `root` still lacks, and returns data that reads them."""
    if data.stream:
        raise _needs_files()
    sources = {name: each for name, each in (("train", data.train), ("val", data.val)) if each}
    splits = {name: _files_of(each, root / name, data, encoder) for name, each in sources.items()}
    record = {"identity": encoder.identity(data), "latent_scale": encoder.model.latent_scale}
    try:
        is_finished = _claim(root, record, [*splits.values()])
        _complete(root, [(sources[name], each) for name, each in splits.items()], encoder)
        if not is_finished:
            files.write_text(root / RECORD, json.dumps(record | {"finished": True}))
    except OSError as error:
        raise RunError(
            f"{root} cannot be written: {error.strerror}. Repeating the command keeps what is done."
        ) from None
    for split in splits.values():
        _warn_of_other_labels(split, data.facts["class_names"])
    return replace(data, train=splits["train"], val=splits.get("val"))


@dataclass(frozen=True)
class _Names:
    """Names each example's file after its class and its picture, without a list of them all."""

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    classes: Sequence[str]

    def picture(self, row: int) -> str:
        return self.store.name(int(self.rows[row]))

    def __getitem__(self, row: int) -> str:
        stem = self.picture(row).rpartition(os.sep)[2].rpartition(".")[0]
        return f"{self.classes[self.labels[row]]}/{stem}{SUFFIX}"


def _needs_files() -> UsageError:
    return UsageError(
        "model.write_latents names each file after a picture's, so it needs dataset=image_folder. "
        "Other data is cached without that key."
    )


def _files_of(source: Source, folder: Path, data: Data, encoder: Encoder) -> LatentFiles:
    if not isinstance(source, ImageSource) or not Path(source.split.store.name(0)).is_file():
        raise _needs_files()
    split, classes = source.split, data.facts["class_names"]
    if split.labels is None and len(classes) > 1:
        raise UsageError(
            f"model.write_latents files each picture under its class, and those of {folder.name} "
            "have none. Sort them into class folders."
        )
    rows = np.arange(len(split.store)) if split.rows is None else split.rows
    labels = (np.zeros(len(rows)) if split.labels is None else split.labels[rows]).astype(np.int32)
    return LatentFiles(
        folder=folder,
        names=_Names(split.store, rows, labels, classes),
        labels=labels,
        shape=encoder.model.latent_shape(data.facts["image_size"]),
        skip_damaged=source.skip_damaged,
    )


def _claim(root: Path, record: dict[str, Any], splits: Sequence[LatentFiles]) -> bool:
    """Takes an empty folder or one that this cache was begun in, and says if that is finished."""
    # The record comes before any latent, so this order is right even if another task has begun.
    is_used = root.is_file() or (root.is_dir() and any(files.visible_entries(root)))
    if not (root / RECORD).exists():
        if is_used:
            raise UsageError(
                f"model.write_latents={root} is not empty, and is left as it is. Name a new "
                "folder, or train from a cache there with dataset=latent_folder."
            )
        for split in splits:
            _refuse_collisions(split)
        (root / RECORD.parent).mkdir(parents=True, exist_ok=True)
        with locked(root / RECORD.parent, "claim"):
            if not (root / RECORD).exists():
                files.write_text(root / RECORD, json.dumps(record | {"finished": False}))
    found = {}
    with contextlib.suppress(ValueError):
        found = json.loads((root / RECORD).read_bytes())
    if found.get("identity") != record["identity"]:
        raise UsageError(
            f"model.write_latents={root} was begun with other pictures, another size or another "
            "VAE, and is left as it is. Name a new folder."
        )
    return bool(found["finished"])


def _refuse_collisions(split: LatentFiles) -> None:
    names, seen = split.names, dict[str, int]()
    assert isinstance(names, _Names)
    for row in range(len(split)):
        # Some file systems do not tell cases apart.
        if (first := seen.setdefault(names[row].casefold(), row)) != row:
            raise UsageError(
                f"{names.picture(first)} and {names.picture(row)} would share the file "
                f"{split.folder / names[row]}. Rename one of them."
            )


def _complete(root: Path, splits: Sequence[tuple[Source, LatentFiles]], encoder: Encoder) -> None:
    every = [(source, split, chunk) for source, split in splits for chunk in chunks_of(source)]

    def is_done(share: tuple[Source, LatentFiles, range]) -> bool:
        return all(map(share[1].has, share[2]))

    if all(map(is_done, every)):
        return
    scratch, meter = root / RECORD.parent, Meter(f"Encoding into {root}", "images")
    with own_share(scratch, every, is_done) as shares, meter:
        meter.total = len(shares)
        for source, split, chunk in shares:
            missing = np.array([row for row in chunk if not split.has(row)])
            for first in range(0, len(missing), AT_ONCE):
                batch = encoder.encoded(source, rows := missing[first : first + AT_ONCE])
                damaged = batch.get("damaged", np.zeros(len(rows), bool))
                for row, pair in zip(rows[~damaged], batch["latent"][~damaged], strict=True):
                    write_pair(split.folder / split.names[row], pair, scratch)
                for row in rows[damaged]:
                    terminal.warn(f"{split.names[row]} is left out, as its picture is damaged.")
                meter.tick(len(rows))
            meter.done += 1


def _warn_of_other_labels(split: LatentFiles, classes: Sequence[str]) -> None:
    present = sorted(classes[label] for label in np.unique(split.labels))
    if present != list(classes[: len(present)]):
        terminal.warn(
            f"The original numbers the classes of {split.folder} by its sorted folders, which "
            "gives other labels than these. Give every split all classes, in sorted order."
        )
