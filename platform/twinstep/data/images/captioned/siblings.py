"""Reads pictures such as `cat.jpg`, whose caption is in `cat.txt` or `cat.jpg.txt`."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from twinstep.data.columns import Texts, TextsWriter
from twinstep.data.images.captioned.text import (
    EXCERPT_BYTES,
    caption_in,
    encoding_for,
    excerpts,
    suspects,
)
from twinstep.data.images.decoding import Damaged, read_bytes
from twinstep.data.images.files import SAMPLED, Files, sample, scan
from twinstep.data.images.split_folders import splits_named_in
from twinstep.data.index import IndexBuilder, IndexContents, evenly_spaced
from twinstep.data.skipped import Skipped
from twinstep.data.tree import normalised_name
from twinstep.errors import UsageError

_CAPTIONS_READ = 5000


@dataclass(frozen=True)
class Siblings(Files):
    caption_files: Texts
    first_line: bool
    encoding: str | None = None
    shared_encoding: str | None = None
    """Holds the guess for all captions that are not UTF-8."""

    def caption(self, row: int) -> str:
        if not (name := self.caption_files[row]):
            raise Damaged("has no caption in a .txt file beside it")
        try:
            content = read_bytes(self.root / name)
        except Damaged as error:
            raise Damaged(f"has a caption file that {error}") from None
        encoding = encoding_for(content, self.encoding, self.shared_encoding)
        return caption_in(content, self.first_line, encoding)


def index_siblings(root: Path, builder: IndexBuilder) -> IndexContents:
    names, caption_files, lengths = TextsWriter(), TextsWriter(), []
    skipped, folders = Skipped(), []
    for prefix, pictures, sizes in scan(builder, root, skipped, used=(".txt",)):
        folders += [prefix] if pictures else []
        texts = {
            normalised_name(name[:-4]): name for name in sizes if name.lower().endswith(".txt")
        }
        unused = set(texts.values())
        for name in pictures:
            text = texts.get(normalised_name(name)) or texts.get(
                normalised_name(name.rpartition(".")[0])
            )
            names.append(prefix + name)
            caption_files.append(prefix + text if text else "")
            lengths.append(sizes[text] if text else 0)
            unused.discard(text or "")
        for name in sorted(unused):
            skipped.add("caption file(s) that no picture uses", prefix + name)
    if not any(lengths):
        raise UsageError(
            f"{root} has pictures but no captions: no .txt files with text beside them, and no "
            ".csv, .tsv, .jsonl, .tar or captions*.json file. For a table of another name, make "
            "dataset.root that file."
        )
    builder.digest(lengths)
    rows = evenly_spaced(len(names), SAMPLED)
    sample(builder, (root / name for r in rows for name in (names[r], caption_files[r]) if name))
    notes = {**suspects(lengths), "skipped": skipped.notes}
    some = (caption_files[row] for row in evenly_spaced(len(names), _CAPTIONS_READ))
    found = {"inner splits": splits_named_in(folders), "excerpts": excerpts(_starts(root, some))}
    return names.columns("names") | caption_files.columns("captions"), notes | found


def _starts(root: Path, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    for name in filter(None, names):
        with contextlib.suppress(OSError), (root / name).open("rb") as file:
            yield name, file.read(EXCERPT_BYTES)
