"""Tokenises the files of one split into the cache, and accounts for every record."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep import UsageError, terminal
from twinstep.caching import usable_cores
from twinstep.errors import listing
from twinstep_zoo.text.chats import Rendered
from twinstep_zoo.text.encoder import Encoder
from twinstep_zoo.text.files import JSON, PLAIN, TextFile
from twinstep_zoo.text.pieces import Piece, pieces_of
from twinstep_zoo.text.progress import Progress
from twinstep_zoo.text.reading import Reader
from twinstep_zoo.text.records import Chat, Fields, Malformed
from twinstep_zoo.text.store import Entry, NewColumn, cached, home_of

RECORD = np.dtype([("start", "<i8"), ("stop", "<i8"), ("prompt", "<i8"), ("hash", "<u8")])
"""Describes a document or a chat: its place among the tokens, how many of them come before the
first answer, and their hash."""

_CHARACTERS_A_CORE = 2**18
_OVERHEAD = 64
"""Counts what each text costs in memory beside its own characters, so that short ones add up."""


@dataclass(frozen=True)
class Corpus:
    """Holds the tokens of some files, in the columns `tokens`, `answers` and `records`."""

    entry: Entry
    files: Sequence[TextFile]

    @property
    def has_chats(self) -> bool:
        return bool(self.entry.notes["chats"])

    @property
    def noun(self) -> str:
        return "chat(s)" if self.has_chats else "document(s)"

    @property
    def digest(self) -> str:
        return str(self.entry.notes["digest"])

    @property
    def name(self) -> str:
        return listing((file.path for file in self.files), 1)

    def report(self) -> None:
        """Says how the files were read, and what was skipped. A cached corpus says it again."""
        notes = self.entry.notes
        if notes["fields"]:
            terminal.say(f"Read {'; '.join(notes['fields'])} from {self.name}")
        for encoding, numbers in notes["encodings"].items():
            paths = listing((self.files[number].path for number in numbers), 3)
            terminal.warn(
                f"Read as {encoding}, not UTF-8: {paths}. If that is wrong, set dataset.encoding=…"
            )
        for reason, (count, number, place) in notes["skipped"].items():
            first = ", ".join(filter(None, [str(self.files[number].path), place]))
            terminal.warn(f"Skipped {count:,} {reason}. The first is {first}.")


def tokenised(
    files: Sequence[TextFile],
    encoder: Encoder,
    column: str | Sequence[str] | None,
    encoding: str | None,
    cache: str | None,
) -> Corpus:
    """Returns the files' tokens, which are found in the cache by content and never by path."""
    contents = [[file.digest, file.format, file.compression] for file in files]
    home = home_of(cache, [contents, encoder.digest, column, encoding])
    task = f"Tokenising {listing((file.path for file in files), 1)}"
    progress = Progress(task, sum(file.size for file in files), home)

    def build(new_column: NewColumn) -> dict[str, Any]:
        texts, writer = _Texts(files, encoder, column, encoding), _Writer(new_column, encoder)
        with progress.working() as advance:
            for batch in _batches(texts):
                advance(writer.write(batch), texts.position())
        return texts.notes | {"digest": writer.digest, "records": writer.records.count}

    corpus = Corpus(cached(home, build, progress.waiting), files)
    corpus.report()
    if not corpus.entry.notes["records"]:
        raise UsageError(f"There is no usable text in {corpus.name}.")
    return corpus


def _batches(texts: Iterable[Piece | Rendered]) -> Iterator[list[Any]]:
    batch, size, most = [], 0, _CHARACTERS_A_CORE * usable_cores()
    for each in texts:
        batch.append(each)
        size += len(each.text) + _OVERHEAD
        if size >= most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class _Texts:
    """Yields what there is to tokenise, and notes how it was read, without any path."""

    files: Sequence[TextFile]
    encoder: Encoder
    column: str | Sequence[str] | None
    encoding: str | None

    def __post_init__(self) -> None:
        self.notes: dict[str, Any] = {"chats": None, "fields": [], "encodings": {}, "skipped": {}}
        self._number, self._place, self._finished = 0, "", 0
        self._reader: Reader | None = None

    def position(self) -> int:
        """Returns how many bytes of all files have been read."""
        return self._finished + (self._reader.position() if self._reader else 0)

    def __iter__(self) -> Iterator[Piece | Rendered]:
        for number, file in enumerate(self.files):
            self._number, self._place = number, ""
            reader = self._reader = Reader(file, self.encoding)
            try:
                yield from self._plain(reader) if file.format == PLAIN else self._each(file, reader)
            except Malformed as problem:
                place = f", {self._place}," if self._place else ""
                raise UsageError(f"{file.path}{place} {problem}") from None
            if reader.detected:
                self.notes["encodings"].setdefault(reader.detected, []).append(number)
            self._reader, self._finished = None, self._finished + file.size

    def _plain(self, reader: Reader) -> Iterator[Piece]:
        piece = None
        for piece in pieces_of(reader.blocks()):
            self._expect(chats=False)
            yield piece
        if not piece:
            self._skip("empty file(s)")

    def _each(self, file: TextFile, reader: Reader) -> Iterator[Piece | Rendered]:
        def wanted(names: Sequence[str]) -> list[str]:
            return [name for name in names if name in Fields.among(names, self.column).names]

        records = reader.json_records() if file.format == JSON else reader.parquet_records(wanted)
        fields = None
        for self._place, record in records:
            if not fields:
                fields = Fields.among(list(record), self.column)
                if (named := " and ".join(map(repr, fields.main))) not in self.notes["fields"]:
                    self.notes["fields"].append(named)
            yield from self._content(fields.read(record))
        if not fields:
            self._skip("empty file(s)")

    def _content(self, content: str | Chat | None) -> Iterator[Piece | Rendered]:
        if content is None:
            return self._skip("empty record(s)")
        self._expect(chats=isinstance(content, Chat))
        if isinstance(content, Chat) and not content.answers:
            return self._skip("chat(s) without an answer")
        if isinstance(content, Chat):
            self.notes["joint"] = content.joint
        rendered = None if isinstance(content, str) else self.encoder.renderer.render(content)
        text = rendered.text if rendered else str(content)
        try:
            text.encode()
        except UnicodeError:
            return self._skip("record(s) with half a Unicode character, such as \\ud83d")
        yield from [rendered] if rendered else pieces_of([text])

    def _expect(self, chats: bool) -> None:
        if self.notes["chats"] not in (None, chats):
            this, others = ("a chat", "documents") if chats else ("a document", "chats")
            raise Malformed(
                f"is {this}, but {others} came before it. A dataset holds one kind. Choose the "
                "files with dataset.files=…, or the field with dataset.column=…"
            )
        self.notes["chats"] = chats

    def _skip(self, reason: str) -> None:
        self.notes["skipped"].setdefault(reason, [0, self._number, self._place])[0] += 1


class _Writer:
    """Tokenises batches, and appends them to the columns."""

    def __init__(self, new_column: NewColumn, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tokens = new_column("tokens", encoder.dtype)
        self._answers = new_column("answers", np.dtype(bool))
        self.records = new_column("records", RECORD)
        self._start, self._hash = 0, hashlib.blake2b(digest_size=8)

    @property
    def digest(self) -> str:
        columns = self._tokens, self._answers, self.records
        hashes = [column.hash.hexdigest() for column in columns]
        return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()

    def write(self, batch: Sequence[Any]) -> int:
        """Returns the number of tokens that it wrote."""
        before = self._tokens.count
        if isinstance(batch[0], Piece):
            for piece, tokens in zip(batch, self._encoder.documents(batch), strict=True):
                self._append(tokens, piece.last)
        else:
            for tokens, answers in self._encoder.chats(batch):
                self._answers.append(answers)
                self._append(tokens, last=True, prompt=int(answers.argmax()))
        return self._tokens.count - before

    def _append(self, tokens: np.ndarray, last: bool, prompt: int = 0) -> None:
        self._tokens.append(tokens)
        self._hash.update(tokens.tobytes())
        if last:
            content = int.from_bytes(self._hash.digest(), "little")
            self.records.append([(self._start, self._tokens.count, prompt, content)])
            self._start, self._hash = self._tokens.count, hashlib.blake2b(digest_size=8)
