"""Converts the original's checkpoints, and infers all sizes from their tensors.

A checkpoint is a Flax parameter tree in msgpack. A finetuned one has `proj`, and only one for TVQA
also has an audio encoder.
"""

import functools
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Converted, UsageError, terminal
from twinstep.errors import listing
from twinstep.files import visible_entries
from twinstep.settings import flatten, from_dict
from twinstep.weights import Lazy, require_fit
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.data.settings import PUBLISHED, facts_of
from twinstep_zoo.merlot_reserve.settings import Backbone, Pretraining
from twinstep_zoo.merlot_reserve.tasks.definitions import Task, Tvqa, Vcr

TOKENIZER = "lowercase_encoder.json"
_SECOND_STAGE = {
    "output_grid": [18, 32],
    "odd_step_grid": [24, 24],
    "seq_len": 1312,
    "max_text_seq_len": 1024,
    "whole_frames": True,
}
_SAVED = re.compile(r"ckpt_(0|[1-9]\d*)")
_RELEASED = re.compile(r"((vcr|tvqa)_finetune_)?(base|large)(_resadapt)?")
_DEPTHS = {"vit": "vision", "audio": "audio", "span": "span", "joint": "joint"}


def canonical_name(released: str) -> str:
    name = released.replace("/", ".").replace("Embed_0.embedding", "weight")
    name = re.sub(r"layer_(\d+)", lambda found: f"layers.{int(found[1])}", name)
    return re.sub(r"\.(kernel|scale)$", ".weight", name)


def canonical_array(released: str, array: np.ndarray) -> np.ndarray:
    """Reshapes a released array to torch's layout, merging its head axis.

    Heads are outputs of the query, key and value kernels, and inputs of the other kernels.
    """
    if released.endswith("bias"):
        return array.reshape(-1)
    if not released.endswith("kernel"):
        return array
    into_heads = re.search(r"(qkv|query|key|value).kernel$", released)
    return array.reshape((len(array), -1) if into_heads else (-1, array.shape[-1])).T


def canonical_weights(released: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        canonical_name(name): canonical_array(name, np.asarray(array, np.float32))
        for name, array in released.items()
    }


def convert(kind: type[Pretraining], file: Path) -> Converted:
    from flax.serialization import msgpack_restore

    from twinstep_jax.modules import parameter_shapes

    file = _checkpoint_in(file) if file.is_dir() else file
    try:
        released = flatten(msgpack_restore(file.read_bytes())["params"])
        settings, weights = _settings(released), canonical_weights(released)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{file} is not a MERLOT Reserve checkpoint, which is one msgpack file with `params`: "
            f"{type(error).__name__}: {error}"
        ) from None
    definition: Backbone
    if "proj.weight" in weights:
        task: type[Task] = Tvqa if "audio_num_layers" in settings else Vcr
        terminal.say(f"These weights were finetuned on {task.name.upper()}.")
        weights.pop("contrastive_scales", None)  # Finetuning carries them along, unused.
        weights["score"] = weights.pop("proj.weight").ravel()
        definition = from_dict(task, settings, "model")
        facts: dict[str, Any] = {"task": task.name, "finetuned_on": task.name}
    else:
        # The weights do not reveal the patch grid, but the released files' names do.
        stage = _SECOND_STAGE if "resadapt" in file.name else {}
        definition = from_dict(kind, settings | stage, "model")
        facts = facts_of(PUBLISHED) | {"prose": False}
    if (beside := file.with_name(TOKENIZER)).exists():
        facts["tokenizer"] = tokens.load(str(beside), definition.vocab_size).json
    else:
        terminal.warn(f"{TOKENIZER} is not beside {file.name}, so the export has no tokenizer.")
    tensors = {name: Lazy.of(each) for name, each in weights.items()}
    shapes = parameter_shapes(functools.partial(definition.flax, facts))
    require_fit(tensors, shapes, f"The weights in {file}")
    return Converted(definition, facts, tensors)


def say_assumed_grid(definition: Backbone) -> None:
    """Says which patch grid `convert` has assumed, and which overrides give another."""
    grid = "×".join(map(str, definition.output_grid))
    assumed = f"The weights do not tell the patch grid, so {grid} is assumed"
    if not isinstance(definition, Pretraining):
        terminal.say(f"{assumed}. For another, add 'model.output_grid=[ROWS,COLUMNS]'")
        return
    if definition.whole_frames:
        reason = "second stage's, as the file's name has `resadapt`. For the first"
        other = {key: getattr(Pretraining, key) for key in _SECOND_STAGE}
    else:
        reason = "first stage's, as the file's name lacks `resadapt`. For the second"
        other = _SECOND_STAGE
    overrides = (f"model.{key}={json.dumps(each).replace(' ', '')}" for key, each in other.items())
    terminal.say(f"{assumed}. That is the {reason} stage, add:\n  {shlex.join(overrides)}")


def _checkpoint_in(folder: Path) -> Path:
    """Returns the last checkpoint that the original's training saved, or a folder's one release."""
    names = [each.name for each in visible_entries(folder) if each.is_file()]
    if steps := [int(found[1]) for name in names if (found := _SAVED.fullmatch(name))]:
        terminal.say(f"Converting ckpt_{max(steps)}, the folder's last checkpoint.")
        return folder / f"ckpt_{max(steps)}"
    if len(found_here := sorted(filter(_RELEASED.fullmatch, names))) != 1:
        held = f"several checkpoints: {listing(found_here)}" if found_here else "no ckpt_STEP"
        raise UsageError(f"The folder {folder} holds {held}. Name one file.")
    return folder / found_here[0]


def _settings(released: Mapping[str, np.ndarray]) -> dict[str, Any]:
    vocabulary, width = released["token_encoder.Embed_0.embedding"].shape
    layers = [name for name in released if name.endswith("pre_attn_ln.scale")]
    settings = {
        "hidden_size": width,
        "size_per_head": released["vision_encoder.seq_attnpool.key.bias"].shape[1],
        "vocab_size": vocabulary,
        "vit_patch_size": round((len(released["vision_encoder.embedding.kernel"]) / 3) ** 0.5),
    }
    # Finetuning drops the span encoder, and for VCR the audio encoder too.
    for key, prefix in _DEPTHS.items():
        if depth := sum(name.startswith(prefix) for name in layers):
            settings[f"{key}_num_layers"] = depth
    if "audio_num_layers" in settings:
        settings["audio_patch_size"] = len(released["audio_encoder.embedding.kernel"])
    return settings
