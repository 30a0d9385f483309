"""Lays a chat out with its template, and finds the answers in the result.

Few templates mark their answers, and many change an earlier turn when a later one follows. So the
whole chat is rendered again with a placeholder for one answer, and what differs is that answer.
"""

import datetime
import functools
import re
from dataclasses import dataclass
from typing import Any

from twinstep import UsageError
from twinstep_zoo.text.records import ANSWERER, Chat, Malformed, Message

_PLACEHOLDER = "\ue000answer\ue001"
_BLANK = {"role": ANSWERER, "content": _PLACEHOLDER}
_QUESTION = {"role": "user", "content": "Why?"}
_TODAY = datetime.date(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[tuple[int, int]]
    """Lists the ranges of characters that are answers, each with the end of its turn."""


class Renderer:
    """Renders chats for one tokenizer. `start` is the text of its start token, if it adds one."""

    def __init__(self, tokenizer: Any, start: str) -> None:
        self._tokenizer, self._start = tokenizer, start

    def render(self, chat: Chat) -> Rendered:
        if not self._tokenizer.chat_template:
            return self._without_template(chat)
        text = self._apply(chat.messages, chat.tools)
        return Rendered(text, [self._answer(chat, at, text) for at in chat.answers])

    def _without_template(self, chat: Chat) -> Rendered:
        if chat.joint is None:
            raise Malformed(
                "is a chat, but the tokenizer has no chat template. Name a Jinja file with "
                "dataset.chat_template=…, or take a model that is tuned for chat."
            )
        *prompts, answer = (message["content"] for message in chat.messages)
        prompt = self._start + "\n\n".join(prompts) + chat.joint
        text = prompt + answer + self._tokenizer.eos_token
        return Rendered(text, [(len(prompt), len(text))])

    def _answer(self, chat: Chat, at: int, text: str) -> tuple[int, int]:
        earlier, later = chat.messages[:at], chat.messages[at + 1 :]
        blanked = self._apply([*earlier, _BLANK, *later], chat.tools)
        before, found, after = blanked.partition(_PLACEHOLDER)
        start = _shared(text, before)
        stop = len(text) - _shared(text[start:][::-1], after[::-1])
        if not found or not text[start:stop].strip():
            raise Malformed(
                f"has an answer, message {at + 1}, that the chat template leaves out. Remove the "
                "chat, or name another template with dataset.chat_template=…"
            )
        if self._has_preamble:
            prompt = self._apply(earlier, chat.tools, prompting=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        end = self._end_of_turn.match(text, stop)
        return start, end.end() if end else stop

    @functools.cached_property
    def _sample(self) -> tuple[str, str]:
        """Returns what stands before and after the answer in the shortest chat."""
        before, found, after = self._apply([_QUESTION, _BLANK]).partition(_PLACEHOLDER)
        if not found:
            raise UsageError(
                "The chat template does not print the assistant's content. Name another with "
                "dataset.chat_template=…"
            )
        return before, after

    @functools.cached_property
    def _has_preamble(self) -> bool:
        """Says whether the model itself writes what opens an answer, such as `<think>`."""
        prompt = self._apply([_QUESTION], prompting=True)
        return prompt != self._sample[0] and not self._apply([_QUESTION]).startswith(prompt)

    @functools.cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        """Matches the added token that follows an answer, or else the text that closes one."""
        before, closing = self._sample
        template = str(self._tokenizer.chat_template)
        added = [each for each in self._tokenizer.get_added_vocab() if each.strip()]
        used = [each for each in added if each in before + closing or each in template]
        used.sort(key=len, reverse=True)
        end = self._tokenizer.eos_token
        tokens = [rf"\s*{re.escape(each)}(?:{re.escape(end)})?" for each in used]
        # A template may put the end token after the last turn only.
        texts = closing, closing.rstrip().removesuffix(end)
        return re.compile("|".join([*tokens, *map(re.escape, texts)]))

    def _apply(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        import jinja2

        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_timeless(self._tokenizer.get_chat_template(tools=tools)),
                tokenize=False,
                add_generation_prompt=prompting,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template is not valid Jinja in its line {error.lineno}: {error.message} "
                "Name a sound one with dataset.chat_template=…"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Malformed(f"is refused by the chat template: {error}") from None


@functools.cache
def _timeless(template: str) -> str:
    """Fixes the date that a template prints, so that a later cache gets the same tokens."""
    return _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), template)


def _shared(first: str, second: str) -> int:
    """Returns the length of the start that two texts have in common."""
    if first.startswith(second):
        return len(second)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(first))
