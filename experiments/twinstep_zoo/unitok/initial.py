"""Draws UniTok's initial weights from the published distributions."""

import math
import re

import numpy as np

from twinstep.weights import Shape
from twinstep_zoo.unitok.settings import Settings


def initial(settings: Settings, name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    if bound := _uniform_bound(settings, name, shape):
        return rng.uniform(-bound, bound, shape)
    if name == "encoder.pos_embed":
        return np.zeros(shape)
    if len(shape) > 1:
        return _deviation(settings, name, shape) * rng.standard_normal(shape, np.float32)
    if name == "logit_scale":
        return np.full(shape, math.log(1 / 0.07))
    return np.zeros(shape) if name.endswith("bias") else np.ones(shape)


def _uniform_bound(settings: Settings, name: str, shape: Shape) -> float | None:
    if name == "quantizer.codebooks":
        return 1 / (36 * math.sqrt(shape[-1]))
    fan_in = {
        r"encoder\.pool\.proj\..*": 9 * settings.widths[1],
        r"projection\..*": settings.widths[2],
        r"text_encoder\..*fc1\.bias": settings.text.width,
        r"text_encoder\..*fc2\.bias": 4 * settings.text.width,
    }
    return next((n**-0.5 for pattern, n in fan_in.items() if re.fullmatch(pattern, name)), None)


def _deviation(settings: Settings, name: str, shape: Shape) -> float:
    if name.startswith("text_encoder."):
        width, depth = settings.text.width, settings.text.depth
        layer = name.removesuffix(".weight").rpartition(".")[2]
        return {
            "token_embedding": 0.02,
            "positional_embedding": 0.01,
            "qkv": width**-0.5,
            "projection": width**-0.5,
            "fc1": (2 * width) ** -0.5,
        }.get(layer, (2 * depth * width) ** -0.5)
    if len(shape) == 2:
        return 0.02
    cells = math.prod(shape[2:])
    if name.startswith("encoder."):
        outputs_per_group = 1 if ".conv2_kxk." in name else shape[0]
        return math.sqrt(2 / (cells * outputs_per_group))
    return 0.5 * math.sqrt(2 / (cells * (shape[0] + shape[1])))
