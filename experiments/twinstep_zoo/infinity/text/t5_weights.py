"""Reads a T5 encoder's sizes and weights for the twins, which run it inside the step."""

import json
import math
from dataclasses import dataclass

import numpy as np

from twinstep import UsageError
from twinstep.weights import Lazy, Tensors, open_safetensors
from twinstep_zoo.infinity.text import t5

PART = "t5"
"""Names the encoder among the twins' tensors."""
_ON_HOST = "With model.text_device=cpu, transformers runs it on the host."
_BLOCK = {
    "attention_norm": "0.layer_norm",
    **{name: f"0.SelfAttention.{name}" for name in "qkvo"},
    "ffn_norm": "1.layer_norm",
    "wo": "1.DenseReluDense.wo",
}
_GATED = {"gate": "1.DenseReluDense.wi_0", "wi": "1.DenseReluDense.wi_1"}
_UNGATED = {"wi": "1.DenseReluDense.wi"}


@dataclass(frozen=True)
class T5Shape:
    width: int
    hidden: int
    depth: int
    heads: int
    head_size: int = 64
    vocabulary: int = 32128
    gated: bool = True
    """Chooses the gated GELU of Flan-T5 and T5 1.1, in place of the first T5's ReLU."""
    buckets: int = 32
    max_distance: int = 128
    eps: float = 1e-6

    def relative_buckets(self, length: int) -> np.ndarray:
        """Returns, as (query, key), the row of the position bias that each pair of tokens takes.

        Each direction has half of the rows. Near keys have one each, and far ones share rows that
        cover exponentially growing ranges.
        """
        offsets = np.arange(length) - np.arange(length)[:, None]
        distances, half, near = np.abs(offsets), self.buckets // 2, self.buckets // 4
        reach = np.log(np.maximum(distances, near) / near) / math.log(self.max_distance / near)
        # A distance at which a range begins must not be rounded into the range before it.
        far = np.minimum(near + (reach * (half - near) + 1e-9).astype(int), half - 1)
        return np.asarray(half * (offsets > 0) + np.where(distances < near, distances, far))


_KNOWN = {
    f"google/flan-t5-{size}": T5Shape(t5.WIDTHS[f"google/flan-t5-{size}"], *sizes)
    for size, sizes in {
        "small": (1024, 8, 6),
        "base": (2048, 12, 12),
        "large": (2816, 24, 16),
        "xl": (5120, 24, 32),
        "xxl": (10240, 24, 64),
    }.items()
}
"""Lists the known encoders' sizes, so that building or planning a model downloads nothing."""


def shape_of(name: str) -> T5Shape:
    if name in _KNOWN:
        return _KNOWN[name]
    config = t5.config_of(name)
    if (kind := config.feed_forward_proj) not in ("gated-gelu", "relu"):
        raise UsageError(f"{t5.KEY}={name} has {kind} layers, which the step lacks. {_ON_HOST}")
    return T5Shape(
        width=config.d_model,
        hidden=config.d_ff,
        depth=config.num_layers,
        heads=config.num_heads,
        head_size=config.d_kv,
        vocabulary=config.vocab_size,
        gated=kind == "gated-gelu",
        buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        eps=config.layer_norm_epsilon,
    )


def weights_of(name: str, shape: T5Shape) -> Tensors:
    """Returns the encoder's tensors as float32, under the twins' names."""
    stored, layers = _stored(name), _BLOCK | (_GATED if shape.gated else _UNGATED)
    names = {
        "embed": "shared" if "shared.weight" in stored else "encoder.embed_tokens",
        "position_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
        **{
            f"blocks.{n}.{ours}": f"encoder.block.{n}.layer.{theirs}"
            for n in range(shape.depth)
            for ours, theirs in layers.items()
        },
        "norm": "encoder.final_layer_norm",
    }
    if missing := [each for each in names.values() if f"{each}.weight" not in stored]:
        raise UsageError(f"{t5.KEY}={name} lacks weights, such as {missing[0]}.weight.")
    return {f"{PART}.{n}.weight": _widened(stored[f"{each}.weight"]) for n, each in names.items()}


def _stored(name: str) -> Tensors:
    folder = t5.folder_of(name)
    files, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if not (folder / files[0]).is_file():
        try:
            files = sorted(set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{t5.KEY}={name} needs {files[0]}, or a {index.name}.") from None
    return {n: each for file in files for n, each in open_safetensors(folder / file)[0].items()}


def _widened(tensor: Lazy) -> Lazy:
    return Lazy(tensor.shape, lambda index: tensor.load(index).astype(np.float32))
