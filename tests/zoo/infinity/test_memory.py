"""Infinity's temporary memory grows in proportion to its tokens."""

import functools

import numpy as np
import pytest

from twinstep import Draws, Knobs
from twinstep.config.validation import from_dict
from twinstep.contracts.backend_config import BackendConfig
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.scales import Scales

pytestmark = pytest.mark.system

# The blocks and the tokenizer are narrow, so that attention's scores would outweigh everything.
MODEL = {"width": 32, "depth": 2, "heads": 2, "text_encoder": "builtin", "text_length": 16}
TOKENIZER = {"bits": 4, "base_channels": 4, "groups": 2, "encoder_mult": [1], "decoder_mult": [1]}
PAIRS = (Scales(1.0, 6), Scales(1.5, 7)), (Scales(2.5, 8), Scales(1.25, 9))


def batch_for(model, scales):
    batch = {
        "image": np.zeros((1, *scales.pixels(model.token_pixels), 3), np.uint8),
        "text": np.zeros((1, model.text_length, model.text_width), np.float32),
        "text_length": np.ones(1, np.int32),
    }
    return model._with_draws(batch, Draws(0, "train", 0, np.arange(1)), "train")


def compiled_temporaries(model, batch):
    import jax

    from twinstep_jax.twin import Twin

    twin = Twin(functools.partial(model.flax, {}), BackendConfig())

    def loss(weights, batch):
        outputs, _ = twin.call("__call__", weights, jax.random.key(0), (), batch, Knobs({}))
        return outputs["loss"].sum()

    program = jax.jit(jax.grad(loss)).lower(twin.abstract, batch).compile()
    return program.memory_analysis().temp_size_in_bytes


def allocated_peak(model, batch):
    """Returns the most bytes that torch's allocator held, which includes kernels' own buffers."""
    import torch

    twin, batch = model.torch({}), {name: torch.tensor(each) for name, each in batch.items()}
    batch["paths"] = batch["paths"].float()
    with torch.profiler.profile(profile_memory=True) as profile:
        twin(batch, Knobs({}))["loss"].sum().backward()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    return np.cumsum([each.nbytes() for each in events]).max()


@pytest.mark.parametrize("pair", PAIRS, ids=["265-533", "915-1834"])
def test_doubling_the_tokens_multiplies_temporary_memory_by_at_most_2_2(backend, pair):
    model = from_dict(Infinity, MODEL | {"tokenizer": TOKENIZER | {"res_blocks": 1}}, "model")
    fewer, more = (sum(model.trained_scales(each.pixels(1)).lengths) for each in pair)
    assert 2 <= more / fewer < 2.05
    measure = compiled_temporaries if backend == "jax" else allocated_peak
    small, large = (measure(model, batch_for(model, scales)) for scales in pair)
    print(f"{fewer} tokens take {small:,} bytes, and {more} take {large:,}.")
    assert 1.5 < large / small <= 2.2
