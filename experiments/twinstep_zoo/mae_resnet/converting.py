"""Implements `convert`, which reads the original's artifacts, work directories and checkpoints."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from twinstep import Converted, UsageError, files, terminal
from twinstep.errors import listing
from twinstep.settings import as_number, flatten, from_dict
from twinstep.weights import Lazy, Tensors, digest_of, require_fit
from twinstep_zoo.flax_files import checkpoint_step, newest_checkpoint, read_checkpoint, read_tree
from twinstep_zoo.mae_resnet import released
from twinstep_zoo.vae.source import VaeShape

if TYPE_CHECKING:
    from twinstep_zoo.mae_resnet.definition import MaeResNet

HUB_FILES = (*released.METADATA_OF, f"{released.FOLDER}/*", released.NOTES, "*metadata.json")
"""Lists what is downloaded. Of models in sub-folders it is the metadata alone, to name them by."""
_LATENT_CHANNELS = VaeShape().latent_channels
_PUBLISHED_PATCH_SIZE = 2
_CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class _Artifact:
    """Holds weights as the original stored them, with their metadata, which may be empty."""

    path: Path
    tree: Mapping[str, Any]
    metadata: Mapping[str, Any]


def convert(kind: type["MaeResNet"], path: Path, given: Mapping[str, Any]) -> Converted:
    """`given` holds the command's `model.*` overrides."""
    artifact = _read(path.absolute())
    weights, config = _weights(artifact), _stated_config(artifact)
    config = config or _inferred_config(weights, artifact.path, given.get("input_patch_size"))
    settings = {key: getattr(config, key) for key in released.SHARED_SETTINGS}
    # The original leaves `num_classes` out of its metadata, whatever their number.
    classes = weights["fc.bias"].shape[0]
    shapes = kind(**settings).shapes(config.in_channels, classes)
    require_fit(weights, shapes, f"The weights in {artifact.path}")

    # A VAE that the notes name may be on another machine.
    vae = {"vae": given["vae"]} if "vae" in given else {}
    if notes := _notes(artifact.path, weights):
        model = from_dict(kind, {**notes["model"], **settings, **vae}, "model")
        facts = notes["facts"]
    else:
        is_latent = config.in_channels == _LATENT_CHANNELS
        input = "online_latent" if is_latent else "pixel"
        model = from_dict(kind, {**settings, **vae, "input": input}, "model")
        facts = {
            "image_size": [released.SIDE] * 2,
            "channels": 3 if is_latent else config.in_channels,
            "num_classes": classes,
        }
        reads = f"the latents that {model.vae} gives of" if is_latent else "the pixels of"
        terminal.say(f"Taking the input to be {reads} {released.SIDE}×{released.SIDE} pictures")
    history = {
        "step": int(as_number(artifact.metadata.get("step")) or 0),
        "ema_decay": as_number(artifact.metadata.get("ema_decay")) or 0.0,
        "precision": "bf16" if config.use_bf16 else "fp32",
    }
    return Converted(model, {**facts, "original": history}, weights)


def read_arrays(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    artifact = _read(path.absolute())
    arrays = {name: each.read() for name, each in _weights(artifact).items()}
    return dict(artifact.metadata.get("model_config", {})), arrays


def _read(path: Path) -> _Artifact:
    """Reads what `path` names. In a folder, it looks where the original does and in its order."""
    if checkpoint_step(path) is not None and not _weights_in(path):
        return _read_checkpoint(path)
    if path.is_file():
        by_metadata = {metadata: weights for weights, metadata in released.METADATA_OF.items()}
        return _read_artifact(path.with_name(by_metadata.get(path.name, path.name)))
    children = (path / released.FOLDER, path / _CHECKPOINTS)
    folder = next((each for each in children if each.is_dir()), path)
    if file := _weights_in(folder):
        return _read_artifact(file)
    if checkpoint := newest_checkpoint(folder):
        return _read_checkpoint(checkpoint)
    if models := _models_below(folder):
        raise UsageError(
            f"The models are in sub-folders. Add one of these to the path: {listing(models, 20)}"
        )
    raise UsageError(
        f"{folder} has no {' or '.join(released.METADATA_OF)}, and no checkpoint_<step>. Name the "
        f"original's work directory, or its folder {released.FOLDER}."
    )


def _weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in released.METADATA_OF if (folder / name).is_file()), None)


def _models_below(folder: Path) -> list[str]:
    found = []
    for prefix, entries in files.walk(folder):
        for name in set(entries.files) & set(released.METADATA_OF.values()):
            if prefix and _read_json(folder / prefix / name).get("kind", "mae") == "mae":
                found.append(prefix.rstrip("/"))
    return found


def _read_artifact(file: Path) -> _Artifact:
    beside = file.with_name(released.METADATA_OF.get(file.name, released.METADATA))
    metadata = _read_json(beside) if beside.exists() else {}
    if (kind := metadata.get("kind", "mae")) != "mae":
        raise UsageError(f"{beside} describes a model of the kind {kind}, and not mae.")
    terminal.say(f"Reading {terminal.pasteable(file)}")
    tree = read_tree(file)
    return _Artifact(file, tree.get("params", tree), metadata)


def _read_checkpoint(path: Path) -> _Artifact:
    key, tree = read_checkpoint(path, ["ema_params", "params"])
    kind = "EMA" if key == "ema_params" else "raw"
    terminal.say(f"Reading the {kind} weights of {terminal.pasteable(path)}")
    # A checkpoint stores no settings, but the artifact of its work directory does.
    stated = path.parent.parent / released.FOLDER / released.METADATA
    metadata = _read_json(stated) if path.parent.name == _CHECKPOINTS and stated.is_file() else {}
    of_raw = {} if key == "ema_params" else {"ema_decay": 0}
    return _Artifact(path, tree, metadata | of_raw | {"step": checkpoint_step(path)})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as JSON: {error}. Repair or remove it.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} should hold a JSON object. Repair or remove it.")
    return found


def _weights(artifact: _Artifact) -> Tensors:
    arrays = flatten(artifact.tree) if isinstance(artifact.tree, Mapping) else {}
    are_arrays = all(isinstance(each, np.ndarray) and each.ndim for each in arrays.values())
    needed = "encoder.conv1.kernel", "decoder.head.bias", "fc.bias"
    if (missing := [name for name in needed if name not in arrays]) or not are_arrays:
        cause = f"it lacks {listing(missing)}" if missing else "it has values that are not arrays"
        raise UsageError(f"{artifact.path} does not hold a whole MAE-ResNet: {cause}.")
    # On a single host, the original's `process_allgather` puts an axis before every tensor.
    if all(each.ndim > 1 and len(each) == 1 for each in arrays.values()):
        arrays = {name: each[0] for name, each in arrays.items()}
    return {name: Lazy.of(each) for name, each in released.canonical_weights(arrays).items()}


def _stated_config(artifact: _Artifact) -> released.ModelConfig | None:
    if (stated := artifact.metadata.get("model_config")) is None:
        return None
    try:
        return from_dict(released.ModelConfig, stated, "model_config")
    except UsageError as error:
        raise UsageError(f"In the metadata beside {artifact.path}: {error}") from None


def _inferred_config(weights: Tensors, path: Path, fold: object) -> released.ModelConfig:
    """Reads the settings off the shapes, for weights without metadata."""
    folded = weights["decoder.head.bias"].shape[0]
    # Only the product of the channels and the squared fold is stored. The original has 4 or 3.
    fits = (n for n in (_LATENT_CHANNELS, 3, 1) if n * math.isqrt(folded // n) ** 2 == folded)
    channels = next(fits, folded)
    if isinstance(fold, int) and fold > 0 and folded % fold**2 == 0:
        channels = folded // fold**2
    firsts = [name for name in weights if name.endswith(".conv1.weight")]
    depths: Any = [max(1, sum(f".layer{s}." in name for name in firsts)) for s in (1, 2, 3, 4)]
    config = released.ModelConfig(
        base_channels=weights["encoder.conv1.weight"].shape[0],
        layers=tuple(depths),
        in_channels=channels,
        input_patch_size=math.isqrt(folded // channels),
        patch_size=_PUBLISHED_PATCH_SIZE,
    )
    terminal.warn(
        f"{path} comes without `model_config`. Its shapes suggest {channels} input channel(s) and "
        f"model.input_patch_size={config.input_patch_size}. The published model.patch_size="
        f"{config.patch_size} and model.dropout_prob=0 are assumed, unless you add others."
    )
    return config


def _notes(file: Path, weights: Tensors) -> dict[str, Any] | None:
    """Returns what our own export noted, unless other weights have replaced its own since."""
    path = file.parent.parent / released.NOTES
    notes = _read_json(path) if path.is_file() else {}
    is_whole = all(isinstance(notes.get(key), dict) for key in ("model", "facts"))
    return notes if is_whole and notes.get("weights") == digest_of(weights) else None
