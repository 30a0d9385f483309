"""Finds the text files under a root, and the split that each belongs to."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from twinstep import UsageError, terminal
from twinstep.caching import IndexBuilder, IndexContents, indexed
from twinstep.datasets import splits_among
from twinstep.errors import listing
from twinstep.files import walk

PLAIN, JSON, PARQUET = "plain text", "JSON", "Parquet"
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ".tokens"), PLAIN),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
}
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


@dataclass(frozen=True)
class TextFile:
    path: Path
    size: int
    digest: str
    """Holds the hash of the file's bytes, by which its tokens are found again after a move."""

    @property
    def compression(self) -> str | None:
        return suffix if (suffix := self.path.suffix.lower()) in COMPRESSIONS else None

    @property
    def format(self) -> str:
        return _FORMATS.get(_uncompressed(self.path.name).suffix, PLAIN)


def files_by_split(
    root: Path, patterns: Sequence[str], named_splits: bool, cache: str | None
) -> dict[str, list[TextFile]]:
    """Returns the files of `train`, and of `val` and `test` if there are any, and reports them."""

    def build(builder: IndexBuilder) -> IndexContents:
        return {}, _survey(root, patterns, named_splits, builder)

    notes = indexed(cache, root, build, "text files", patterns, named_splits).notes
    splits = notes["splits"]
    if len(splits) > 1 or notes["skipped"]:
        for split, files in splits.items():
            terminal.say(f"{split}: {listing((name for name, _, _ in files), 4)}")
    for reason, names in notes["skipped"].items():
        terminal.warn(_skipped(reason, names))
    return {
        split: [TextFile(root / name, size, digest) for name, size, digest in files]
        for split, files in splits.items()
    }


def _survey(root: Path, patterns: Sequence[str], named_splits: bool, builder: IndexBuilder) -> dict:
    def described(path: Path) -> tuple[int, str]:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                builder.meter.tick()
                return file.tell(), digest
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None

    if not root.is_dir():
        if _uncompressed(root.name).suffix in (".csv", ".tsv"):
            raise UsageError(
                f"dataset.root={root} is a table. Save it as JSON Lines or Parquet, or give it the "
                "suffix .txt to train on it as one document."
            )
        return {"splits": {"train": [["", *builder.part(root, described)]]}, "skipped": {}}

    names: list[str] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    for prefix, found in walk(root):
        builder.watch(root / prefix)
        for name in (prefix + each for each in found.files):
            reason = _why_not(name, patterns)
            (skipped[reason] if reason else names).append(name)
    if not names:
        raise UsageError(
            f"dataset.root={root} has no text files. "
            + "".join(f"{_skipped(*each)} " for each in skipped.items())
            + "Choose files by name, as in: dataset.files='[*.py]'"
        )
    assigned = splits_among(names) if named_splits else dict.fromkeys(names, "train")
    if "train" not in assigned.values():
        raise UsageError(
            f"dataset.root={root} has only held-out files: {listing(names, 4)}. Add training "
            "files, or dataset.named_splits=false to train on these."
        )
    splits: dict[str, list] = {"train": [], "val": [], "test": []}
    builder.meter.total = len(names)
    for name, split in assigned.items():
        builder.meter.done += 1
        if split:
            splits[split].append([name, *builder.part(root / name, described)])
        else:
            skipped["outside train, val and test"].append(name)
    return {"splits": {name: files for name, files in splits.items() if files}, "skipped": skipped}


def _skipped(reason: str, names: Sequence[str]) -> str:
    return f"Skipped {len(names):,} file(s) {reason}: {listing(names, 4)}."


def _uncompressed(name: str) -> PurePath:
    path = PurePath(name.lower())
    return path.with_suffix("") if path.suffix in COMPRESSIONS else path


def _why_not(name: str, patterns: Sequence[str]) -> str | None:
    if patterns:
        matches = any(fnmatchcase(name, each) for each in patterns)
        return None if matches else "that dataset.files does not match"
    if str((path := _uncompressed(name)).with_suffix("")) in _ABOUT_THE_DATA:
        return "about the data"
    return None if path.suffix in _FORMATS else "without the suffix of a text file"
