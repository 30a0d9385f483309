"""Makes a transformers configuration from a pretrained model's, the user's and the data's."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.errors import suggest
from twinstep_zoo.huggingface.hub import CONFIG
from twinstep_zoo.huggingface.library import refused_as, transformers

Settings = dict[str, Any]
"""Holds what a `config.json` does."""

_DROPOUT = re.compile(r"dropout|pdrop")
_ANY_DROP = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_connect")
# These choose kernels, which may be code on the hub, or describe the files and not the model.
_IGNORED = re.compile(r"_.*|.*_implementation|auto_map|(torch_)?dtype|transformers_weights")
_UNSUPPORTED = {
    "quantization_config": "it is quantised. Start from the model's unquantised release",
    "is_encoder_decoder": "it has an encoder and a decoder. Wrap it in a module of your own",
    "output_router_logits": "output_router_logits asks for a loss that is not computed. Add "
    "model.config.output_router_logits=false",
}


def as_config(settings: Mapping[str, Any]) -> Any:
    """Returns transformers' object for the content of a `config.json`."""
    kind, library = settings.get("model_type"), transformers()
    if kind not in library.CONFIG_MAPPING:
        hint = suggest(str(kind), library.CONFIG_MAPPING.keys()).partition("Choose")[0]
        raise UsageError(
            f"transformers {library.__version__} has no model_type {kind}, and code from the hub "
            f"is never run. {hint or 'Upgrade it, or wrap the model in a module of your own.'}"
        )
    # Only the reader of files knows how they spell infinity.
    with tempfile.TemporaryDirectory() as folder, refused_as("The model's configuration is wrong"):
        Path(folder, CONFIG).write_text(json.dumps(_without_ignored(settings)))
        return library.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Applies `model.config`, and refuses a key that the architecture does not have."""
    settings = settings | {"model_type": overrides.get("model_type", settings.get("model_type"))}
    return _merged(settings, overrides, as_config(settings), "model.config.")


def completed(settings: Settings, dropout: float | None) -> Settings:
    """Fills in every default, so that a later transformers builds the same model."""
    complete = json.loads(as_config(settings).to_json_string(use_diff=False))
    refuse_unsupported(complete)
    if dropout is None:
        return complete
    if not _set_dropout(complete, dropout):
        raise UsageError(f"model.dropout has no effect, as {complete['model_type']} has none.")
    return complete


def refuse_unsupported(settings: Settings) -> None:
    for key, reason in _UNSUPPORTED.items():
        if settings.get(key):
            raise UsageError(f"This {settings.get('model_type')} model is not supported: {reason}.")


def _merged(settings: Settings, overrides: Mapping[str, Any], config: Any, key: str) -> Settings:
    merged = dict(settings)
    for given, value in overrides.items():
        name = config.attribute_map.get(given, given)
        if _IGNORED.fullmatch(name) or not (name == "model_type" or name in vars(config)):
            hint = suggest(given, [each for each in vars(config) if each[0] != "_"], key)
            raise UsageError(f"{key}{given} is no setting of {config.model_type}. {hint}")
        if name in config.sub_configs and isinstance(value, Mapping):
            inner = getattr(config, name)
            value = _merged(merged.get(name) or inner.to_dict(), value, inner, f"{key}{given}.")
        merged[name] = value
    return merged


def _without_ignored(settings: Mapping[str, Any]) -> Settings:
    return {
        key: _without_ignored(value) if _is_config(key, value) else value
        for key, value in settings.items()
        if not _IGNORED.fullmatch(key)
    }


def _is_config(key: str, value: Any) -> bool:
    return key.endswith("_config") and isinstance(value, Mapping)


def _set_dropout(settings: Settings, rate: float) -> int:
    """Sets the rate of every dropout layer. With 0, no whole layers are dropped either."""
    count = 0
    for key, value in settings.items():
        if isinstance(value, dict):
            count += _set_dropout(value, rate)
        elif type(value) in (int, float) and (_DROPOUT if rate else _ANY_DROP).search(key):
            settings[key], count = rate, count + 1
    return count
