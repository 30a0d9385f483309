"""Draws initial values for tensors, and reads and writes tensors by canonical name."""

from twinstep.contracts.tensors import Lazy, Shape, Slices, Tensors, require_fit
from twinstep.model.initial import lecun_normal, truncated_normal
from twinstep.model.names import name_matches
from twinstep.model.tensor_files import open_safetensors, write_safetensors
from twinstep.runs.weights import HUB, Weights, check_location, digest_of, download, open_weights

__all__ = [
    "HUB",
    "Lazy",
    "Shape",
    "Slices",
    "Tensors",
    "Weights",
    "check_location",
    "digest_of",
    "download",
    "lecun_normal",
    "name_matches",
    "open_safetensors",
    "open_weights",
    "require_fit",
    "truncated_normal",
    "write_safetensors",
]
