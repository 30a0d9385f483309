"""Loads a tokenizer of the transformers library, or builds the byte-level one."""

from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.errors import import_extra
from twinstep_zoo.huggingface.hub import located

KEY = "dataset.tokenizer"
_END = "<|end|>"
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>")
_BYTE_TEMPLATE = (
    "{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def load_tokenizer(name: str | None, chat_template: str | None = None, key: str = KEY) -> Any:
    """Returns the tokenizer of a hub name or a folder, or for None the byte-level one.

    `chat_template` is the path of a Jinja file, which replaces the tokenizer's own template. Code
    that comes with a tokenizer is never run. Errors name the setting `key`.
    """
    template = None if chat_template is None else _template_in(chat_template)
    tokenizer = _byte_level() if name is None else _pretrained(name, key)
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _template_in(path: str) -> str:
    try:
        template = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UsageError(f"dataset.chat_template={path} cannot be read: {reason}.") from None
    if not template.strip():
        raise UsageError(f"dataset.chat_template={path} is empty.")
    return template


def _pretrained(name: str, key: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    folder = located(name, key)
    advice = f"Name a model or a folder that has a tokenizer.json with {key}=…"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each of the library's many loaders fails in its own way.
        reason = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise UsageError(
            f"{key}={name} has no tokenizer that loads without code of its own ({reason}). {advice}"
        ) from None
    # From a config.json alone, the library builds a tokenizer that has no vocabulary.
    if not any((folder / file).exists() for file in _files_of(tokenizer)):
        raise UsageError(f"{key}={name} has no tokenizer files. {advice}")
    return tokenizer


def _files_of(tokenizer: Any) -> list[str]:
    return ["tokenizer.json", "tokenizer_config.json", *tokenizer.vocab_files_names.values()]


def _byte_level() -> Any:
    """Builds a tokenizer with a token for each byte, the end token, and one for each role."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    transformers = import_extra("transformers", "transformers")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_END, *_ROLES])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=_END,
        pad_token=_END,
        chat_template=_BYTE_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
