"""Loads the classifiers for FID and the Inception score. They run in torch on any backend."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from twinstep import UsageError, terminal
from twinstep.errors import import_extra
from twinstep.weights import HUB
from twinstep_zoo.fid.inception import Inception
from twinstep_zoo.pickles import find_file, read_weights

Forward = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_STANDARD = "6726825d"
"""Holds the start of the SHA-256 of the standard Inception's weights file."""
_AT_ONCE = 32


class Seen(NamedTuple):
    """Holds a network's pooled features and logits, with a row for each picture."""

    features: np.ndarray
    logits: np.ndarray


@dataclass(frozen=True)
class Network:
    label: str
    """Holds a suffix for the metrics' names, which is empty only for the standard Inception."""
    forward: Forward

    @torch.no_grad()
    def __call__(self, pictures: np.ndarray) -> Seen:
        """Reads one or more pictures of any size, as bytes of shape (picture, height, width, 3)."""
        batches = torch.tensor(pictures).permute(0, 3, 1, 2).split(_AT_ONCE)
        parts = [self.forward(each.float()) for each in batches]
        return Seen(*(torch.cat(each).cpu().numpy() for each in zip(*parts, strict=True)))


def load(location: str, key: str, metric: str) -> Network:
    path = find_file(location, ["config.json"], key)
    if path.name == "config.json":
        name, forward = Path(location).name or Path.cwd().name, _classifier(location, key)
    else:
        with path.open("rb") as file:
            standard = hashlib.file_digest(file, "sha256").hexdigest().startswith(_STANDARD)
        name, forward = "" if standard else path.stem, _inception(path, key)
    label = name and "_" + re.sub(r"\W", "_", name)
    if label:
        terminal.say(
            f"{metric}{label} is not the standard Inception's {metric}, so it cannot be compared "
            "with published figures."
        )
    return Network(label, forward)


def _inception(path: Path, key: str) -> Forward:
    network = Inception({name: torch.tensor(t.read()) for name, t in read_weights(path).items()})
    try:
        Network("", network)(np.zeros((1, 8, 8, 3), np.uint8))
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"{key}={path} is not the Inception-v3 of 2015: {error}") from None
    return network


def _classifier(location: str, key: str) -> Forward:
    transformers = import_extra("transformers", "transformers")
    described = find_file(location, ["preprocessor_config.json"], key)
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            location.removeprefix(HUB), use_safetensors=True, trust_remote_code=False
        ).eval()
        settings = json.loads(described.read_text("utf-8-sig"))
        mean, std = (torch.tensor(settings[k])[:, None, None] for k in ("image_mean", "image_std"))
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{key}={location} is not an image classifier: {error}") from None
    side, pooled = getattr(model.config, "image_size", 224), []
    head = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-1]
    head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))

    def forward(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = F.interpolate(x / 255, side, mode="bicubic", antialias=True)
        logits = model((x - mean) / std).logits
        return pooled.pop(), logits

    return forward
