"""Adds peft's low-rank adapters to a network, and saves them in its format."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from twinstep import UsageError
from twinstep.errors import import_extra, suggest
from twinstep.weights import Tensors, write_safetensors
from twinstep_zoo.huggingface.library import refused_as
from twinstep_zoo.huggingface.settings import Lora

_ADAPTER = "default"


def peft_config(lora: Lora, network: nn.Module, heads: Collection[str], **more: Any) -> Any:
    """Returns peft's settings for a network that has no adapters yet."""
    inside = tuple(f"{each}." for each in heads)
    layers = {n: each for n, each in network.named_modules() if not f"{n}.".startswith(inside)}
    targets = _named(lora.targets, layers) if lora.targets else _usual(layers, network)
    return import_extra("peft", "peft").LoraConfig(
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(layers[each], Conv1D) for each in targets),
        **more,
    )


def add_adapters(network: nn.Module, lora: Lora, heads: Collection[str]) -> None:
    config = peft_config(lora, network, heads)
    with refused_as("model.lora cannot be applied"):
        import_extra("peft", "peft").inject_adapter_in_model(config, network, _ADAPTER)
    for layer in network.modules():
        if isinstance(inner := getattr(layer, "base_layer", None), nn.Conv2d):
            for name in ("stride", "kernel_size", "dilation"):  # MobileNet pads by them.
                setattr(layer, name, getattr(inner, name))
    for each in heads:
        network.get_submodule(each).requires_grad_(True)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def without_adapters(name: str) -> str:
    """Returns the name that a pretrained tensor has in the network without adapters."""
    return name.replace(".base_layer.", ".")


def initialise(network: nn.Module, name: str) -> None:
    network.get_submodule(name.partition(".lora_")[0]).reset_lora_parameters(_ADAPTER, True)  # type: ignore[operator]


def save_adapters(config: Any, weights: Tensors, folder: Path) -> None:
    """Writes trained adapters and heads as `PeftModel.save_pretrained` does."""
    renamed = {
        "base_model.model." + name.replace(f".{_ADAPTER}", ""): each
        for name, each in weights.items()
    }
    write_safetensors(folder / "adapter_model.safetensors", renamed)
    config.save_pretrained(folder)


def _usual(layers: dict[str, nn.Module], network: Any) -> list[str]:
    output = network.get_output_embeddings()
    # A router returns more than its product, and Mamba's kernels read `out_proj`'s weight directly.
    is_mamba = "mamba" in network.config.model_type
    linear = [
        name
        for name, each in layers.items()
        if isinstance(each, nn.Linear | Conv1D) and each is not output
        if "Router" not in type(each).__name__
        if not (is_mamba and name.endswith(("out_proj", "dt_proj")))
    ]
    return linear or [n for n, e in layers.items() if isinstance(e, nn.Conv2d) and e.groups == 1]


def _named(ends: Sequence[str], layers: dict[str, nn.Module]) -> list[str]:
    found = {end: [name for name in layers if f".{name}".endswith(f".{end}")] for end in ends}
    for end in (end for end, names in found.items() if not names):
        known = (n.rpartition(".")[2] for n, each in layers.items() if hasattr(each, "weight"))
        hint = suggest(end, dict.fromkeys(known))
        raise UsageError(f"model.lora.targets: no layer below the head is called {end}. {hint}")
    return [name for names in found.values() for name in names]
