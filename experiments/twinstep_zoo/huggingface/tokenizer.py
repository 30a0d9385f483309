"""Checks a tokenizer against a model, and reads back the one that was trained with."""

from pathlib import Path
from typing import Any

from twinstep import Facts, UsageError, terminal
from twinstep_zoo.huggingface.bundle import unpacked
from twinstep_zoo.huggingface.configuration import Settings
from twinstep_zoo.huggingface.library import refused_as, transformers

_TRIAL = "In 1704, HE'D said:\n\n  “Cafe\u0301s aren't 光.” "


def trained_tokenizer(network: Facts) -> Any:
    """Returns the tokenizer in the fact `network`."""
    with unpacked(network["files"]) as folder, refused_as("The stored tokenizer cannot be read"):
        return transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def warn_if_read_differently(network: Facts, folder: Path) -> None:
    """Warns where `AutoTokenizer` goes by the architecture, and not by the tokenizer's files."""
    ours = trained_tokenizer(network)
    theirs = transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if (len(ours), ours(_TRIAL).input_ids) != (len(theirs), theirs(_TRIAL).input_ids):
        terminal.warn(
            f"AutoTokenizer WOULD GIVE OTHER TOKENS for this export, since it makes a "
            f"{type(theirs).__name__} for every such model. Use "
            f"{type(ours).__name__}.from_pretrained instead."
        )


def with_vocabulary(config: Settings, size: int, is_chosen: bool, key: str) -> Settings:
    """Gives a model `size` embeddings. One whose number `is_chosen` already must have enough."""
    own = config.get("text_config") or config
    if is_chosen and size > own["vocab_size"]:
        raise UsageError(
            f"The tokenizer of {key} has {size:,} tokens, and the model only "
            f"{own['vocab_size']:,}. Use the model's own tokenizer."
        )
    return config if is_chosen else with_text_settings(config, vocab_size=size)


def with_text_settings(config: Settings, **settings: Any) -> Settings:
    if config.get("text_config"):
        return config | {"text_config": config["text_config"] | settings}
    return config | settings
