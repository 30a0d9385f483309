"""UniTok on several devices, and with the real DINOv2."""

import numpy as np
import pytest

from commands import assert_same, train
from twinstep import UsageError
from twinstep_zoo.unitok.dino import MEAN, STD, backbone_weights
from twinstep_zoo.unitok.settings import Discriminator
from unitok_runs import TINY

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
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    first = model.embeddings
    state = {"cls_token": first.cls_token, "pos_embed": first.position_embeddings}
    state["mask_token"] = first.mask_token
    layers = {"patch_embed.proj": [first.patch_embeddings.projection], "norm": [model.layernorm]}
    for number, block in enumerate(model.encoder.layer):
        at, inner = f"blocks.{number}.", block.attention.attention
        layers[at + "attn.qkv"] = [inner.query, inner.key, inner.value]
        layers[at + "attn.proj"] = [block.attention.output.dense]
        layers |= {
            at + n: [block.get_submodule(n)] for n in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
        }
        state[at + "ls1.gamma"] = block.layer_scale1.lambda1
        state[at + "ls2.gamma"] = block.layer_scale2.lambda1
    for name, parts in layers.items():
        for kind in ("weight", "bias"):
            state[f"{name}.{kind}"] = torch.cat([getattr(each, kind) for each in parts])
    assert (len(state), state["pos_embed"].shape) == (175, (1, 1370, 384))
    file = tmp_path / "dinov2_vits14_pretrain.pth"
    torch.save({name: each.detach() for name, each in state.items()}, file)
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
