"""Infinity's reference case as settings, weights and batches."""

import functools

import numpy as np

from references import Bench, Reference
from twinstep.config.validation import from_dict
from twinstep.contracts.tensors import Lazy
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.released import canonical_names
from twinstep_zoo.infinity.tokenizer.released import read_tokenizer
from twinstep_zoo.infinity.weights import embedded

REFERENCE = Reference("infinity")
CASE = REFERENCE.json


def settings(**changes):
    model, objective = CASE["model"], CASE["objective"]
    return {
        **{key: model[key] for key in ("width", "depth", "heads", "drop_path", "text_dim")},
        "text_length": model["text_max_len"],
        "tokenizer": {key: each for key, each in CASE["tokenizer"].items() if key != "stride"},
        **objective_settings(objective),
        **changes,
    }


def objective_settings(objective):
    weights = "sqrt" if objective["reweight"] else "uniform"
    return {k: objective[k] for k in ("bit_reduction", "label_smoothing")} | {
        "scale_weights": weights
    }


def definition(**changes):
    return from_dict(Infinity, settings(**changes))


@functools.cache
def weights():
    _, tokenizer = read_tokenizer(REFERENCE.folder / "tokenizer.safetensors")
    tensors = canonical_names(REFERENCE.tensors("transformer"))
    tensors |= {name: each.read() for name, each in embedded(tokenizer).items()}
    return {name: each.astype(np.float32) for name, each in tensors.items()}


def bench(backend, changes=None, **config):
    model = {"_target_": "twinstep_zoo.infinity.Infinity", **settings(**changes or {})}
    return Bench(backend, {}, weights(), model=model, **config)


def channels_last(maps):
    return np.ascontiguousarray(np.moveaxis(maps, 1, -1))


def batch():
    step, model = REFERENCE.tensors("step"), definition()
    text = np.zeros((len(step["text_len"]), model.text_length, model.text_width), np.float32)
    text[np.arange(model.text_length) < step["text_len"][:, None]] = step["text"]
    skipping = np.linspace(0, model.drop_path, model.depth)[:, None]
    return {
        "image": channels_last(step["image"]),
        "text": text,
        "text_length": step["text_len"],
        "unconditional": step["cond_drop"].astype(bool),
        "flips": step["flip_mask"].astype(bool),
        "paths": (np.moveaxis(step["path_keep"], -1, 0) / (1 - skipping)).astype(np.float32),
    }


def on(backend, function, *arrays, model=None, tensors=None):
    """`function` of NumPy arrays or dictionaries of them, after the plain twin of a `model`."""
    import jax

    lazy = model and {name: Lazy.of(each) for name, each in (tensors or weights()).items()}
    if backend == "jax":
        from flax import nnx

        from twinstep_jax.modules import filled

        twin = [filled(functools.partial(model.flax, {}), lazy)] if model else []
        return jax.tree.map(np.asarray, nnx.jit(function)(*twin, *arrays))
    import torch

    from twinstep_lightning.modules import filled

    twin = [filled(functools.partial(model.torch, {}), lazy)] if model else []
    found = function(*twin, *jax.tree.map(torch.tensor, arrays))
    return jax.tree.map(lambda each: each.detach().numpy(), found)
