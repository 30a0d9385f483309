"""Turns prompts into tokens, and gives a language model's `predict` its inputs and its output."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinstep import Draws, Facts, Source, UsageError, files, terminal
from twinstep_zoo.huggingface.inputs import is_json, is_table, not_empty, texts_in

_COLUMN = files.Column("", ("prompt", "text", "question"))
_FIELDS = (
    files.Column("", ("instruction", *_COLUMN.names)),
    files.Column("", ("input", "context"), needed=False),
    files.Column("", ("system",), needed=False),
)
_OPENING_TOKENS = 16


class Prompt(NamedTuple):
    text: str
    system: str = ""


def encoded(given: Prompt, tokenizer: Any, facts: Facts, context: int | None) -> list[int]:
    """Lays a prompt out as `dataset=text` did those of the training data."""
    prompt, turns = given.text, {"system": given.system, "user": given.text}
    if facts.get("chat"):
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    else:
        text = "\n\n".join(filter(None, turns.values())) + facts.get("after_prompt", "")
        tokens = tokenizer(text, verbose=False).input_ids
        if tokens and tokens[-1] == tokenizer.eos_token_id:  # Some tokenizers end every text.
            tokens.pop()
    if not tokens:
        raise UsageError(f"The prompt {prompt!r} has no tokens.")
    if context and len(tokens) > context:
        raise UsageError(
            f"The prompt {prompt[:40]!r}… has {len(tokens):,} tokens, which is past the model's "
            f"context of {context:,}."
        )
    return list(tokens)


def held_out(source: Source, count: int) -> list[list[int]]:
    """Returns the openings of rows from all over `source`. A chat's ends before its answer."""
    rows = np.unique(np.linspace(0, len(source) - 1, count).astype(int))
    prompts = []
    for row in rows[:, None]:
        batch = source.read(row, Draws(0, "eval", 0, row))
        tokens, learnt = batch["input_ids"][0], np.flatnonzero(batch["labels"][0][1:] >= 0) + 1
        if learnt.size:
            end = learnt[0] if learnt[0] > 1 else min(_OPENING_TOKENS, learnt[-1])
            prompts.append(tokens[:end].tolist())
    return prompts


def read_prompts(inputs: Sequence[str]) -> list[Prompt]:
    found = (_in_table(each) if is_table(each) else map(Prompt, texts_in(each)) for each in inputs)
    return [prompt for prompts in found for prompt in prompts]


def _in_table(file: str) -> list[Prompt]:
    columns, prompts = _FIELDS if is_json(file) else [_COLUMN], []
    for line, (text, *more) in files.read_table(Path(file), columns):
        about, system = (each or "" for each in more or ("", ""))
        if not (all(isinstance(each, str) for each in (text, about, system)) and text.strip()):
            raise UsageError(f"{file}, line {line}, has no prompt that is text.")
        prompts.append(Prompt(f"{text}\n\n{about}" if about.strip() else text, system))
    return not_empty(prompts, file)


def check_output(output: Path) -> None:
    if output.suffix.lower() not in (".txt", ".jsonl") or output.is_dir():
        raise UsageError(f"-o {output} should name a file that ends in .txt or .jsonl.")


def as_text(prompts: Sequence[str], completions: Sequence[str], as_chat: bool) -> str:
    pairs = zip(prompts, completions, strict=True)
    return "\n\n".join(prompt + "\n→ " * as_chat + completion for prompt, completion in pairs)


def write(output: Path, prompts: Sequence[str], completions: Sequence[str], as_chat: bool) -> None:
    text = as_text(prompts, completions, as_chat)
    if output.suffix.lower() == ".jsonl":
        records = (
            {"prompt": p, "completion": c} for p, c in zip(prompts, completions, strict=True)
        )
        text = "\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    files.write_text(output, text + "\n")
    terminal.say(f"Wrote {len(prompts):,} completion(s) to {terminal.pasteable(output)}")
