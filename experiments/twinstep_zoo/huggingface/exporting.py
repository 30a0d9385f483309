"""Writes a trained network as a folder that transformers or peft loads."""

from pathlib import Path

from twinstep import Facts, UsageError
from twinstep.weights import HUB, Tensors
from twinstep_lightning.modules import filled
from twinstep_lightning.pretrained import save_pretrained
from twinstep_zoo.huggingface.bundle import unpack
from twinstep_zoo.huggingface.lora import peft_config, save_adapters
from twinstep_zoo.huggingface.network import Network
from twinstep_zoo.huggingface.settings import Lora
from twinstep_zoo.huggingface.tokenizer import warn_if_read_differently

_PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}


def write_model(_: Lora, network: Network, weights: Tensors, facts: Facts, folder: Path) -> None:
    save_pretrained(filled(network.build, weights | network.fixed_weights()), folder)
    unpack(facts["files"], folder)
    if (folder / "tokenizer.json").exists():
        warn_if_read_differently(facts, folder)


def write_adapters(
    lora: Lora, network: Network, weights: Tensors, facts: Facts, folder: Path
) -> None:
    if not lora.rank:
        raise UsageError("The run has no adapters, as it has no model.lora.rank. Use huggingface.")
    base, revision = network.location, None
    if not Path(base).is_absolute():
        base, _, revision = base.removeprefix(HUB).partition("@")
    kind = type(network.skeleton)
    config = peft_config(
        lora,
        network.skeleton,
        network.heads,
        task_type=_PEFT_TASKS.get(network.task),
        auto_mapping={"base_model_class": kind.__name__, "parent_library": kind.__module__},
        base_model_name_or_path=base,
        revision=revision,
        modules_to_save=network.heads or None,
        inference_mode=True,
    )
    save_adapters(config, weights, folder)
    # Beside the adapter, it would make transformers look for a whole model's weights.
    network.skeleton.config.save_pretrained(folder / "base")
    unpack(facts["files"], folder)
