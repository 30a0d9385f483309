"""Recognises what a record holds: a document, a chat, or a prompt with its answer."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinstep.errors import listing
from twinstep.files import Column

Message = dict[str, Any]
ANSWERER = "assistant"

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ANSWERER, "gpt", "chatgpt", "bot", "model"), ANSWERER),
    **{role: role for role in ("system", "developer", "tool", "ipython")},
}
# Chats come first, since their files often repeat each chat in a field `text`.
_USUAL = (
    (("messages", "conversations", "conversation"),),
    (("instruction",), ("output", "response")),
    (("prompt",), ("completion", "response")),
    (("text", "content", "document"),),
)


class Malformed(Exception):
    """Says what is wrong with a record, in words that follow the record's place."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    given: int = 0
    """Counts the first messages that are all prompt, whatever their roles."""
    tools: list[Any] | None = None
    joint: str | None = None
    """Joins a prompt to its answer where there is no template. With None, a template is needed."""

    @property
    def answers(self) -> list[int]:
        """Returns the positions of the messages that the model learns to write."""
        return [
            at
            for at, message in enumerate(self.messages)
            if at >= max(self.given, 1) and message["role"] == ANSWERER and _says(message)
            if message.get("weight") != 0
        ]


@dataclass(frozen=True)
class Fields:
    """Names the fields that are read from one file's records."""

    main: tuple[str, ...]
    """Names the one field of a document or a chat, or those of a prompt and its answer."""
    context: str | None
    """Names the field that an instruction is about, if the prompt is an instruction."""

    @classmethod
    def among(cls, names: Sequence[str], column: str | Sequence[str] | None) -> "Fields":
        """Finds the fields that `dataset.column` names, or else the usual ones."""

        def find(*options: str) -> str | None:
            if options[0] in names:
                return options[0]
            return None if (at := Column("", options).find(names)) is None else names[at]

        given = [column] if isinstance(column, str) else column
        for form in [[(name,) for name in given]] if given else _USUAL:
            main = tuple(name for options in form if (name := find(*options)) is not None)
            if len(main) == len(form):
                is_instruction = len(main) == 2 and main[0] == find("instruction")
                return cls(main, (find("input", "context") or "input") if is_instruction else None)
        wanted = " and ".join(given) if given else "text, messages, or prompt and completion"
        raise Malformed(
            f"has no field {wanted}, only: {listing(names) or 'none'}. Name the text's or the "
            "chat's field with dataset.column=NAME, or two with dataset.column='[PROMPT,ANSWER]'."
        )

    @property
    def names(self) -> set[str | None]:
        return {*self.main, self.context, "system", "tools", "history"}

    def read(self, record: Mapping[str, Any]) -> str | Chat | None:
        """Returns a record's document or chat, or None if it is empty."""
        for name in self.main:
            if name not in record:
                raise Malformed(
                    f"has no field {name}, only: {listing(record) or 'none'}. All records of a "
                    "file need the fields of its first."
                )
        values = [record[name] for name in self.main]
        if any(value is None or value == [] for value in values):
            return None
        if all(isinstance(value, list) for value in values):
            parts = [[_message(each) for each in value] for value in values]
            messages = _system(record) if parts[0][0]["role"] != "system" else []
            given = len(messages) + len(parts[0]) if len(parts) == 2 else 0
            messages += [message for part in parts for message in part]
            return Chat(messages, given, _tools(record))
        texts = [_text(name, record) for name in self.main]
        if len(texts) == 1:
            return texts[0] if texts[0].strip() else None
        prompt, answer = texts
        if self.context and (context := _text(self.context, record)).strip():
            prompt = f"{prompt}\n\n{context}"
        turns = [{"role": "user", "content": prompt}, {"role": ANSWERER, "content": answer}]
        earlier = _system(record) + _history(record)
        return Chat(earlier + turns, len(earlier), joint="\n\n" if self.context else "")


def _text(name: str, record: Mapping[str, Any]) -> str:
    if not isinstance(value := record.get(name), str | None):
        raise Malformed(f"has {repr(value)[:40]} in its field {name}, which should be text.")
    return value or ""


def _system(record: Mapping[str, Any]) -> list[Message]:
    return [{"role": "system", "content": text}] if (text := _text("system", record)) else []


def _tools(record: Mapping[str, Any]) -> list[Any] | None:
    """Reads `tools`, which is often JSON inside a text, since Parquet needs one type for all."""
    tools = record.get("tools") or None
    with contextlib.suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if not isinstance(tools, list | None):
        raise Malformed(f"has {repr(tools)[:40]} in its field tools, which should be a list.")
    return tools or None


def _history(record: Mapping[str, Any]) -> list[Message]:
    """Reads the turns that came before an instruction."""
    pairs = record.get("history") or []
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise Malformed("has a history that is not a list of [question, answer] pairs.")
    turns = (zip(("user", ANSWERER), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": text} for turn in turns for role, text in turn]


def _message(value: Any) -> Message:
    """Returns a message with `role` and `content`, which ShareGPT calls `from` and `value`."""
    if not isinstance(value, dict) or not ({"role", "from"} & value.keys()):
        raise Malformed(f"has {repr(value)[:40]} in the place of a message with role and content.")
    # Parquet gives each message the fields of all others, as nulls.
    message = {name: each for name, each in value.items() if each is not None}
    role = message.pop("from", message.get("role"))
    if str(role).lower() not in _ROLES:
        raise Malformed(f"has the unknown role {role!r}. Use system, user, assistant or tool.")
    if not ({"content", "value", "tool_calls"} & value.keys()):
        raise Malformed(f"has a message without content, only: {listing(value)}.")
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Malformed(f"has a message whose content is not text: {repr(content)[:40]}")
    return message | {"role": _ROLES[str(role).lower()], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _says(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))
