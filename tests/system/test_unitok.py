"""UniTok on several devices, and with the real DINOv2."""

import numpy as np
import pytest

from commands import assert_same, train
from twinstep import UsageError
from twinstep.weights import download
from twinstep_zoo.unitok.dino import MEAN, STD, backbone_weights
from twinstep_zoo.unitok.settings import Discriminator
from unitok_runs import TINY

FILE = "model.safetensors"
SHARDED = "backend={devices:2,sharding:fsdp,activation_checkpointing:true}"
# In JAX, each layout is minutes of tracing and compiling.
BACKENDS = [
    pytest.param("lightning", marks=pytest.mark.system),
    pytest.param("jax", marks=pytest.mark.learn),
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_sharded_devices_match_one_adaptive_weight_included(backend, trained, tmp_path):
    run = train(tmp_path / "run", *TINY, f"backend={backend}", SHARDED)
    assert len(run.curve("train/adaptive")) == 6
    assert_same(run, trained(*TINY, f"backend={backend}"), 1e-4)


@pytest.mark.learn
def test_resuming_in_jax_changes_nothing(trained, tmp_path):
    for step in (2, 5, 8):
        train(tmp_path / "run", *TINY, "backend=jax", f"run.stop_at={step}")
    assert_same(train(tmp_path / "run", *TINY, "backend=jax"), trained(*TINY, "backend=jax"))


@pytest.mark.system
def test_dinov2_is_the_same_from_its_authors_file(tmp_path):
    import torch
    from safetensors.torch import load_file

    stored = load_file(download("hf://facebook/dinov2-small", [FILE]) / FILE)
    state = {name: stored[f"embeddings.{name}"] for name in ("cls_token", "mask_token")}
    state["pos_embed"] = stored["embeddings.position_embeddings"]
    layers = {"patch_embed.proj": ["embeddings.patch_embeddings.projection"], "norm": ["layernorm"]}
    for number in range(12):
        block, layer = f"blocks.{number}.", f"encoder.layer.{number}."
        inner = f"{layer}attention.attention."
        layers[block + "attn.qkv"] = [inner + "query", inner + "key", inner + "value"]
        layers[block + "attn.proj"] = [layer + "attention.output.dense"]
        layers |= {block + n: [layer + n] for n in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}
        state |= {f"{block}ls{n}.gamma": stored[f"{layer}layer_scale{n}.lambda1"] for n in (1, 2)}
    for name, parts in layers.items():
        for kind in ("weight", "bias"):
            state[f"{name}.{kind}"] = torch.cat([stored[f"{each}.{kind}"] for each in parts])
    assert (len(state), state["pos_embed"].shape) == (175, (1, 1370, 384))
    file = tmp_path / "dinov2_vits14_pretrain.pth"
    torch.save(state, file)
    found = backbone_weights(Discriminator(backbone=str(file)))
    expected = backbone_weights(Discriminator())
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        np.testing.assert_array_equal(found[name].read(), each.read())
    with pytest.raises(UsageError, match=r"heads=6"):
        backbone_weights(Discriminator(backbone=str(tmp_path), heads=12))


@pytest.mark.system
def test_our_dinov2_matches_transformers():
    import jax
    import torch
    import transformers

    from twinstep_jax import modules as jax_modules
    from twinstep_lightning import modules as torch_modules
    from twinstep_zoo.unitok.flax_twin import discriminator as in_flax
    from twinstep_zoo.unitok.torch_twin import discriminator as in_torch

    settings, weights = Discriminator(), backbone_weights(Discriminator())
    # At the size it was trained for, since transformers resamples positions in its own way.
    image = np.random.default_rng(0).random((1, 518, 518, 3), np.float32)
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        given = torch.tensor((image - MEAN) / STD).float().permute(0, 3, 1, 2)
        states = theirs(given, output_hidden_states=True).hidden_states
        ours = torch_modules.filled(lambda: in_torch.Dino(settings), weights)
        found = [ours(torch.tensor(2 * image - 1))]
    ours = jax_modules.filled(lambda rngs: in_flax.Dino(settings, rngs), weights)
    found.append(jax.jit(lambda module, x: module(x))(ours, 2 * image - 1))
    for taps in found:
        for number, tokens in zip(settings.taps, taps, strict=True):
            expected = states[number + 1].numpy()
            error = np.abs(np.asarray(tokens) - expected).max() / np.abs(expected).max()
            print(f"block {number}: {error:.1e}")
            assert error < 1e-4
