"""Finds a model of the transformers library inside a module, and saves it as that library does."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from twinstep import terminal
from twinstep.errors import UsageError, listing

__all__ = ["save_pretrained"]

_PREPROCESSORS = (
    "PreTrainedTokenizerBase",
    "ImageProcessingMixin",
    "FeatureExtractionMixin",
    "ProcessorMixin",
)


def networks_in(module: nn.Module) -> Iterator[Any]:
    """Yields the outermost of transformers' models in `module`, which may be one itself."""
    return _outermost(module, _loaded("transformers", "PreTrainedModel"))


def save_pretrained(
    module: nn.Module, folder: Path, as_adapter: bool = False, classes: Sequence[str] = ()
) -> None:
    """Saves the one transformers model in `module` for `from_pretrained`, and may alter it.

    Adapters of peft are merged into it, or with `as_adapter` saved alone. Any tokenizer or
    processor that a layer holds as an attribute is saved too. `classes` name the outputs of a
    classifier that has as many, and no names of its own.
    """
    kinds = _loaded("peft", "PeftModel") + _loaded("transformers", "PreTrainedModel")
    network = _the_one(module, list(dict.fromkeys(_outermost(module, kinds))))
    _warn_of_the_rest(module, network)
    is_wrapped = isinstance(network, _loaded("peft", "PeftModel"))
    if as_adapter and not is_wrapped:
        raise UsageError("The model holds no PeftModel. Use --format huggingface.")
    if not as_adapter:
        network = network.merge_and_unload() if is_wrapped else _merged(network)
    unnamed = {number: f"LABEL_{number}" for number in range(len(classes))}
    if classes and network.config.id2label == unnamed:
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: number for number, name in enumerate(classes)}
    network.save_pretrained(folder)
    held = (value for layer in module.modules() for value in vars(layer).values())
    for each in held:
        if isinstance(each, _loaded("transformers", *_PREPROCESSORS)):
            each.save_pretrained(folder)


def _loaded(library: str, *names: str) -> tuple[Any, ...]:
    """Returns a library's classes. One that is not imported has none in any model."""
    return tuple(getattr(sys.modules[library], n) for n in names) if library in sys.modules else ()


def _outermost(module: nn.Module, kinds: tuple[type, ...]) -> Iterator[Any]:
    if isinstance(module, kinds):
        yield module
        return
    for child in module.children():
        yield from _outermost(child, kinds)


def _the_one(module: nn.Module, networks: list[Any]) -> Any:
    if len(networks) == 1:
        return networks[0]
    if not networks:
        raise UsageError(f"{type(module).__name__} holds no model of the transformers library.")
    names = listing(name for name, each in module.named_modules() if each in networks)
    raise UsageError(
        f"{type(module).__name__} holds several of transformers' models: {names}. Get it with "
        "twinstep.load_torch, and call save_pretrained on the one that you want."
    )


def _warn_of_the_rest(module: nn.Module, network: nn.Module) -> None:
    inside = set(network.parameters())
    if outside := [name for name, each in module.named_parameters() if each not in inside]:
        terminal.warn(
            f"These parameters are outside {type(network).__name__}, and are left out: "
            f"{listing(outside)}. An export without --format has them all."
        )


def _merged(network: Any) -> Any:
    """Merges adapters that were put into the network itself, without a `PeftModel` around it."""
    kinds = _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")
    if getattr(network, "_hf_peft_config_loaded", False):
        raise UsageError(
            "An adapter from add_adapter or load_adapter cannot be exported. Build the model with "
            "peft.get_peft_model, or get it with twinstep.load_torch and call save_pretrained."
        )
    for name, layer in list(network.named_modules()):
        if isinstance(layer, kinds):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())
    return network
