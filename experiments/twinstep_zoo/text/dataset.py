"""Declares the keys of `dataset=text` and `dataset=prose`, and assembles their splits."""

import importlib.util
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from twinstep import Data, Dataset, UsageError, terminal
from twinstep.datasets import check_encoding, check_present, stable_hash
from twinstep.errors import import_extra
from twinstep.settings import (
    OPERATIONAL,
    Count,
    DataPath,
    Folder,
    NameOrFolder,
    SettingError,
    Within,
)
from twinstep_zoo.huggingface.hub import check_context, located
from twinstep_zoo.text.corpus import Corpus, tokenised
from twinstep_zoo.text.encoder import Encoder
from twinstep_zoo.text.files import PARQUET, PLAIN, TextFile, files_by_split
from twinstep_zoo.text.rows import Rows
from twinstep_zoo.text.selection import Selection, repeated, select
from twinstep_zoo.text.tokenizer import KEY, load_tokenizer


@dataclass(frozen=True, kw_only=True)
class Tokenised(Dataset):
    """Reads documents or chats from plain text, JSON Lines or Parquet."""

    tokenizer: NameOrFolder | None = None
    """Names the tokenizer, by hub name or folder. Null takes one with a token for each byte."""
    length: Annotated[int, Within(4)] = 512
    """Sets the number of tokens in a row."""
    val_fraction: Annotated[float, Within(0, 0.9)] = 0.05
    """Sets the share of the tokens, or of the chats, that is held out if no file is named so."""
    files: tuple[str, ...] = ()
    """Lists patterns for the paths to read, relative to `root`. By default, suffixes decide."""
    named_splits: bool = True
    """Takes files and folders with names such as `train`, `val` and `test` as those splits."""
    column: str | tuple[str, str] | None = None
    """Names the field of a record's text or messages, or the two of its prompt and answer."""
    encoding: str | None = None
    """Names the files' encoding, such as `cp1252`. By default, each file's is detected."""
    chat_template: DataPath | None = None
    """Names a Jinja file that replaces the tokenizer's chat template."""
    split_seed: Count = 0
    """Decides what `val_fraction` holds out. The run's `seed` does not affect that."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for the tokens. The default is `$XDG_CACHE_HOME/twinstep`."""

    @property
    @abstractmethod
    def place(self) -> Path:
        """Returns the file or the folder to read."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.split_seed and not self.val_fraction:
            raise SettingError("split_seed has no effect with dataset.val_fraction=0.")

    def check(self) -> None:
        check_present("root", str(self.place))
        if self.chat_template:
            check_present("chat_template", self.chat_template)
        if not self.place.is_dir():
            self._refuse("dataset.root is one file", "files", "named_splits")
        if not importlib.util.find_spec("transformers"):  # Importing it would take seconds.
            import_extra("transformers", "transformers")

    def open(self) -> Data:
        self.check()
        tokenizer = load_tokenizer(self.tokenizer, self.chat_template)
        encoder = Encoder(tokenizer, self.tokenizer)
        if self.tokenizer and ((folder := located(self.tokenizer, KEY)) / "config.json").exists():
            check_context(folder, self.length, "dataset.length")
        files = files_by_split(self.place, self.files, self.named_splits, self.cache)
        self._refuse_idle_keys(files)
        corpora = self._corpora(files, encoder)
        splits = self._splits(corpora)

        rows = {name: self._rows(*split, encoder.end) for name, split in splits.items()}
        for name, (corpus, selection) in splits.items():
            terminal.say(f"{name}: {_amount(corpus, selection)}, in {len(rows[name]):,} row(s)")
        train, val = corpora["train"], corpora.get("val")
        held_out = [val.digest] if val else [self.val_fraction, self.split_seed]
        return Data(
            train=rows["train"],
            val=rows.get("val"),
            fingerprint=f"{stable_hash(train.digest, *held_out, self.length):016x}",
            facts={
                "vocab_size": len(tokenizer),
                "length": self.length,
                "eos_token_id": encoder.end,
                "chat": train.has_chats and encoder.has_template,
                "tokenizer": self.tokenizer,
                **({"after_prompt": joint} if (joint := train.entry.notes.get("joint")) else {}),
            },
            further={"test": lambda: rows["test"]} if "test" in rows else {},
        )

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(Tokenised, name):
                raise UsageError(f"dataset.{name} has no effect, as {reason}. Leave it out.")

    def _refuse_idle_keys(self, files: dict[str, list[TextFile]]) -> None:
        formats = {file.format for split in files.values() for file in split}
        if formats == {PLAIN}:
            self._refuse("plain text has no records", "column")
        if formats == {PARQUET}:
            self._refuse("Parquet's text is always UTF-8", "encoding")
        if "val" in files:
            self._refuse("the data has a held-out split", "val_fraction", "split_seed")

    def _corpora(self, files: dict[str, list[TextFile]], encoder: Encoder) -> dict[str, Corpus]:
        corpora = {}
        # The training files come last, so that a fault in the small splits shows at once.
        for name in reversed(files):
            corpus = tokenised(files[name], encoder, self.column, self.encoding, self.cache)
            if not corpus.has_chats:
                self._refuse(f"{corpus.name} holds documents, not chats", "chat_template")
            corpora[name] = corpus
        train = corpora["train"]
        for name in [name for name in corpora if name != "train"]:
            if (corpus := corpora[name]).has_chats != train.has_chats:
                raise UsageError(
                    f"{train.name} holds {train.noun}, but {corpus.name} holds {corpus.noun}. "
                    "All splits must hold one kind."
                )
            if count := repeated(corpus, train):
                terminal.warn(f"{count:,} {corpus.noun} of {name} are in the training files too.")
        return corpora

    def _splits(self, corpora: dict[str, Corpus]) -> dict[str, tuple[Corpus, Selection]]:
        splits = {}
        for name, corpus in reversed(corpora.items()):
            fraction = self.val_fraction if name == "train" and "val" not in corpora else 0
            kept, held = select(corpus, self.length, fraction, self.split_seed, self.cache)
            self._account(corpus, kept, held, training=name == "train")
            splits[name] = corpus, kept
            if fraction and not held.records:
                raise UsageError(
                    f"{corpus.name} has only one distinct chat, so none can be held out. Add more, "
                    "or dataset.val_fraction=0."
                )
            if fraction:
                splits["val"] = corpus, held
        return splits

    def _account(self, corpus: Corpus, kept: Selection, held: Selection, training: bool) -> None:
        """Refuses a split that is too small, and warns of the chats that do not fit in a row."""
        length = f"dataset.length={self.length}"
        if corpus.has_chats and not kept.records:
            shortest = corpus.entry.column("records").array["prompt"].min()
            raise UsageError(
                f"No chat in {corpus.name} has an answer within {length}. The shortest prompt has "
                f"{shortest:,} tokens, so raise dataset.length above that."
            )
        if training and not corpus.has_chats and kept.tokens < self.length:
            raise UsageError(
                f"{corpus.name} gives {kept.tokens:,} token(s) to train on, which is less than one "
                f"row of {length}. Add text, or lower dataset.length."
            )
        if cut := kept.cut + held.cut:
            terminal.warn(f"Cut {cut:,} chat(s) of {corpus.name} that are longer than {length}.")
        if kept.unanswered:
            terminal.warn(
                f"Skipped {kept.unanswered:,} chat(s) of {corpus.name} that have no answer within "
                f"{length}."
            )

    def _rows(self, corpus: Corpus, selection: Selection, end: int) -> Rows:
        return Rows(
            tokens=corpus.entry.column("tokens"),
            answers=corpus.entry.column("answers") if corpus.has_chats else None,
            selection=selection,
            length=self.length,
            end=end,
            tokenizer_name=self.tokenizer,
            chat_template=self.chat_template,
        )


@dataclass(frozen=True, kw_only=True)
class Text(Tokenised):
    root: DataPath
    """Names a file, or a folder with files at any depth."""

    @property
    def place(self) -> Path:
        return Path(self.root)


@dataclass(frozen=True, kw_only=True)
class Prose(Tokenised):
    root: DataPath | None = None
    """Names a file or a folder to read in the place of Newton's Opticks, which is built in."""

    @property
    def place(self) -> Path:
        return Path(self.root or Path(__file__).with_name("prose") / "opticks.txt.xz")


def _amount(corpus: Corpus, selection: Selection) -> str:
    whole = selection.records - selection.shared
    parts = [f"{whole:,} {corpus.noun}"] * bool(whole)
    parts += ["one part of a long document"] * bool(selection.shared)
    return f"{selection.tokens:,} tokens from {' and '.join(parts)}"
