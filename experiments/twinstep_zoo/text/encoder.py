"""Turns pieces of documents, and chats, into tokens on all cores."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep_zoo.text.chats import Rendered, Renderer
from twinstep_zoo.text.pieces import Piece
from twinstep_zoo.text.tokenizer import KEY


class Encoder:
    """Wraps a tokenizer's Rust backend, which spreads each batch of texts over its threads.

    It changes the tokenizer that it is given. A copy would round a unigram model's scores, and so
    break its ties differently.
    """

    def __init__(self, tokenizer: Any, name: str | None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(
                f"{KEY}={name} is a {type(tokenizer).__name__}, which the tokenizers library "
                f"cannot run. Name one that has a tokenizer.json with {KEY}=…"
            )
        if tokenizer.eos_token_id is None:
            raise UsageError(
                f"{KEY}={name} has no end token to put between documents. Name the tokenizer of a "
                f"model that generates text with {KEY}=…"
            )
        self.end: int = tokenizer.eos_token_id
        first = tokenizer("a")["input_ids"][0]
        self._start = [first] if first == tokenizer.bos_token_id else []
        self.has_template = bool(tokenizer.chat_template)
        self.renderer = Renderer(tokenizer, tokenizer.bos_token if self._start else "")
        self.dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4")

        self._backend = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = None  # It would add tokens, and trim the others' offsets.
        rules = self._backend.to_str(), self._start, self.end, tokenizer.chat_template
        self.digest = hashlib.sha256(json.dumps([*rules, tokenizer.bos_token]).encode()).hexdigest()

    def documents(self, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
        """Yields each piece's tokens, with the start and end tokens at its document's ends."""
        texts = [piece.context + piece.text for piece in pieces]
        for piece, encoding in zip(pieces, self._backend.encode_batch_fast(texts), strict=True):
            ids = encoding.ids
            if not piece.context:
                ids = self._start + ids
            elif ids[: len(context := self._backend.encode(piece.context).ids)] == context:
                ids = ids[len(context) :]
            else:  # A token spans the cut.
                ids = self._backend.encode(piece.text).ids
            yield np.array(ids + [self.end] * piece.last, self.dtype)

    def chats(self, chats: Sequence[Rendered]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each chat's tokens, and whether each is part of an answer."""
        encodings = self._backend.encode_batch([chat.text for chat in chats])
        for chat, encoding in zip(chats, encodings, strict=True):
            starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
            answers = np.zeros(len(starts), bool)
            for start, stop in chat.answers:
                answers |= (stops > start) & (starts < stop)
            answers[:1] = False  # Nothing predicts the first token.
            yield np.array(encoding.ids, self.dtype), answers
