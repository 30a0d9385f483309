import json

import numpy as np
import pytest

from commands import CHECKOUT, toy
from twinstep.parity.differences import of_activations, of_tensors


def last_json(output):
    return json.loads(output[output.index("{\n") :])


def test_twins_agree_through_a_late_second_update_and_despite_dropout(twinstep, tmp_path):
    arguments = toy("model.dropout=0.2", "model.across_batch=true", experiment="toy_gan")
    found = last_json(twinstep("parity", *arguments, "--json"))
    assert found["agree"] and list(found["phases"]) == ["warmup", "main", "finetune"]
    assert list(found["steps"][-1]["losses"]) == ["loss", "critic_loss"]
    assert 0 < max(step["gradients"] for step in found["steps"]) < 1e-5 and found["drift"] < 1e-5
    assert not list(tmp_path.iterdir())


@pytest.mark.system
@pytest.mark.parametrize(
    ("mistake", "layer", "said"),
    [
        ("epsilon", "blocks.1.norm", "1e-05 in torch and 1e-06 in Flax"),
        ("buried epsilon", "blocks.1.norm", "though its input agrees"),
        ("activation", "blocks.1.down", "after blocks.1.up and before it"),
        ("detach", "blocks.1.up", "Going backward"),
        ("loss", None, "Every layer agrees, but the loss does not"),
        ("shape", "blocks.1.up", "blocks.1.up.bias: absent in torch, (7,) in Flax"),
    ],
)
def test_a_planted_mistake_is_found_in_its_layer(twinstep, mistake, layer, said):
    planted = ["model._target_=planted.Planted", f"model.mistake={mistake}", "optimizer.clip=0.05"]
    found = last_json(twinstep("parity", *toy(*planted), "--json", "--steps=2", expect=1))
    assert not found["agree"] and found["findings"][0]["layer"] == layer
    assert said in found["findings"][0]["explanation"]


def test_two_plain_modules_can_be_compared(twinstep):
    """Flax's GELU is the approximate one by default, and torch's is not."""
    arguments = ["parity", f"--config-dir={CHECKOUT}/docs/tutorial", "+experiment=torch_spirals"]
    assert "--twin" in twinstep(*arguments, expect=2)
    output = twinstep(*arguments, "--twin=flax_mlp.Mlp", expect=1)
    assert "first layer that disagrees is body.2" in output and "after body.0" in output


@pytest.mark.parametrize("word", ["backend.devices=2", "seed=0,1", "optimizer.name=optax.lion"])
def test_what_cannot_be_compared_is_refused(twinstep, word):
    output = twinstep("parity", *toy(word, "optimizer.eps=1e-8"), expect=2)
    assert word.partition("=")[2] in output


def test_activations_are_compared_in_any_layout():
    first = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype(np.float32)
    assert of_activations([first], [first.transpose(0, 2, 3, 1)]) == 0
    assert of_activations([first], [first.transpose(0, 2, 3, 1).reshape(4, 16, 4)]) == 0
    assert of_activations([first], [first * 1.001]) == pytest.approx(1e-3, rel=0.01)
    assert of_activations([first], [first[:2]]) is None


def test_a_gradient_that_is_all_rounding_is_no_difference_but_a_nan_is():
    first = {"weight": np.ones(4), "idle": np.full(4, 1e-9)}
    assert of_tensors(first, first | {"idle": -first["idle"]})["idle"] < 1e-6
    assert of_tensors(first, first | {"idle": np.full(4, np.nan)})["idle"] == np.inf
