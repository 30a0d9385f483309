"""Weights and files for the tests of splice variants and of the port's checkpoints."""

import math

import msgpack
import numpy as np

from twinstep.config.serialization import to_dict
from twinstep.contracts.tensors import Lazy
from twinstep.runs.exports import write_export

HEADER = [
    "##fileformat=VCFv4.2",
    '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
    "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tS",
]
TABLE_HEADER = "#NAME\tCHROM\tSTRAND\tTX_START\tTX_END\tEXON_START\tEXON_END\n"


def write_checkpoint(path, tensors):
    """Flax's format, written without Flax: an array is msgpack's extension type 1."""
    tree = {"step": 7, "params": {}, "batch_stats": None, "opt_state": {"0": {}, "1": {"0": {}}}}
    for name, array in tensors.items():
        *parents, leaf = name.split("/")
        node = tree
        for key in parents:
            node[key] = node.get(key) or {}
            node = node[key]
        node[leaf] = msgpack.ExtType(
            1, msgpack.packb((array.shape, array.dtype.name, array.tobytes()))
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgpack.packb(tree))


def shapes_of(model, facts):
    from twinstep_lightning.modules import tensor_shapes

    return tensor_shapes(lambda: model.torch(facts))


def random_weights(model, facts, seed=0):
    """Weights under which single bases change the probabilities, but none saturates."""
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in shapes_of(model, facts).items():
        if len(shape) > 1:
            weights[name] = rng.normal(0, 0.8 / math.sqrt(math.prod(shape[1:])), shape)
        else:
            weights[name] = rng.normal(name.endswith(("weight", "var")), 0.1, shape)
    return {name: each.astype(np.float32) for name, each in weights.items()}


def settings_of(model):
    return {"_target_": f"twinstep_zoo.splice.{type(model).__name__}", **to_dict(model)}


def export(folder, model, facts, weights):
    card = {"model": settings_of(model), "facts": facts}
    write_export(folder, card, {name: Lazy.of(each) for name, each in weights.items()}, None)
    return folder


def data_lines(text):
    return [line for line in text.splitlines() if not line.startswith("#")]
