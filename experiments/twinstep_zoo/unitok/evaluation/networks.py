"""Loads the classifiers for rFID and the Inception score. They run in torch on any backend."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from twinstep import UsageError, terminal
from twinstep.errors import import_extra
from twinstep.weights import HUB
from twinstep_zoo.pickles import find_file, read_weights
from twinstep_zoo.unitok.evaluation.inception import Inception

Network = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps bytes of shape (picture, height, width, 3) to pooled features and logits."""

_KEY = "model.scoring.features"
_STANDARD = "6726825d"
"""Holds the start of the SHA-256 of the standard Inception's weights file."""


def open_network(location: str) -> tuple[str, Network]:
    """Returns a suffix for the metrics' names, and the network.

    The suffix is empty only for the standard Inception.
    """
    path = find_file(location, ["config.json"], _KEY)
    if path.name == "config.json":
        name, forward = Path(location).name, _classifier(location)
    else:
        with path.open("rb") as file:
            standard = hashlib.file_digest(file, "sha256").hexdigest().startswith(_STANDARD)
        name, forward = "" if standard else path.stem, _inception(path)
    label = name and "_" + re.sub(r"\W", "_", name)
    if label:
        terminal.say(
            f"rfid{label} is not the standard Inception's rFID, so it cannot be compared with "
            "published figures."
        )
    return label, functools.partial(_run, forward)


@torch.no_grad()
def _run(forward: Any, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    features, logits = forward(torch.tensor(images).permute(0, 3, 1, 2).float())
    return features.cpu().numpy(), logits.cpu().numpy()


def _inception(path: Path) -> Inception:
    network = Inception({name: torch.tensor(t.read()) for name, t in read_weights(path).items()})
    try:
        _run(network, np.zeros((1, 8, 8, 3), np.uint8))
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"{_KEY}={path} is not the Inception-v3 of 2015: {error}") from None
    return network


def _classifier(location: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    described = find_file(location, ["preprocessor_config.json"], _KEY)
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            location.removeprefix(HUB), use_safetensors=True, trust_remote_code=False
        ).eval()
        settings = json.loads(described.read_text("utf-8-sig"))
        mean, std = (torch.tensor(settings[k])[:, None, None] for k in ("image_mean", "image_std"))
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{_KEY}={location} is not an image classifier: {error}") from None
    side, pooled = getattr(model.config, "image_size", 224), []
    head = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-1]
    head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))

    def forward(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = F.interpolate(x / 255, side, mode="bicubic", antialias=True)
        logits = model((x - mean) / std).logits
        return pooled.pop(), logits

    return forward
