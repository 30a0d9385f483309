import json

import numpy as np
import pytest

from commands import CHECKOUT, toy
from twinstep.contracts.optimization import ModuleSpec
from twinstep.parity.differences import of_activations, of_each, of_gradients, of_tensors
from twinstep.parity.findings import in_tensors
from twinstep.parity.readings import Gap, Reading
from twinstep.parity.repetition import repeating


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


@pytest.mark.system
def test_a_phase_that_waits_for_its_steps_is_said_to_be_unchecked(twinstep):
    until = "schedule.phases.main.until={metric:train/loss,below:0}"
    arguments = toy(until, "schedule.phases.finetune.length=rest")
    found = last_json(twinstep("parity", *arguments, "--json", "--steps=1"))
    assert found["unchecked"][0].startswith("The phase finetune has no steps")


def subtle(twinstep, mistake, *overrides, expect=1):
    """Compares the first and the last step of each phase."""
    planted = ["model._target_=planted.Subtle", f"model.mistake={mistake}"]
    arguments = toy(*planted, "model.across_batch=true", *overrides)
    return last_json(twinstep("parity", *arguments, "--json", "--steps=2", expect=expect))


ONE_EPOCH = ("dataset.train=960", "schedule.steps=60", "model.rare_example=1")


@pytest.mark.system
@pytest.mark.parametrize(
    ("mistake", "part", "layer", "said"),
    [
        ("evaluation", "evaluation", "blocks.1.up", "eval/loss is off"),
        ("variant", "evaluation", None, "does not: eval_all/loss is off"),
        ("method", "evaluation", None, "describe()/size is off"),
        ("momentum", "statistics", "blocks.1.norm", "Compare the layer's momentum"),
        ("metric", "metrics", None, "size is off"),
        ("faint", "gradients", "faint", "the gradient of faint"),
        ("late", "gradients", "late", "in finetune"),
        ("odd", "loss", None, "At step 20"),
        ("dropout", "settings", "blocks.1.dropout", "0.5 in torch and 0 in Flax"),
    ],
)
def test_a_subtle_mistake_is_found_in_its_part(twinstep, mistake, part, layer, said):
    [finding] = subtle(twinstep, mistake)["findings"]
    assert (finding["part"], finding["layer"]) == (part, layer) and said in finding["explanation"]


@pytest.mark.system
def test_a_parameter_that_one_example_uses_is_compared_in_that_examples_step(twinstep):
    found = subtle(twinstep, "rare", *ONE_EPOCH)
    assert [each["layer"] for each in found["findings"]] == ["rare"]
    assert len(found["steps"]) == 3 * 2 + 1


@pytest.mark.system
def test_subtle_parts_that_are_right_pass_and_unused_parameters_are_named(twinstep):
    found = subtle(twinstep, "none", *ONE_EPOCH, expect=0)
    [note] = found["unchecked"]
    assert "critic.0.weight" in note and "rare" not in note and "late" not in note


@pytest.mark.parametrize(
    ("difference", "is_fault"),
    [
        pytest.param(lambda weight: 1e-12 * weight, True, id="a tiny fault"),
        pytest.param(lambda weight: weight * np.nan, True, id="a NaN"),
        pytest.param(lambda weight: 1.0 * (weight == 1), False, id="a near-tie"),
        pytest.param(lambda weight: np.cos(1e7 * weight), False, id="rounding"),
    ],
)
def test_only_a_difference_that_repeats_is_a_fault(difference, is_fault):
    def measure(state, batch):
        return Reading(suspects={("gradients", "w"): Gap(1.0, difference(state["model/w"]))})

    given = {"model/w": np.ones(8, np.float32)}, {"weight": np.ones(2, np.float32)}
    assert bool(repeating(measure(*given).suspects, measure, *given, ["w"])) == is_fault


def test_an_output_that_one_twin_lacks_differs_but_a_shared_infinity_does_not():
    first = {"scores": np.array([1.0, -np.inf]), "extra": np.ones(1), "map": np.ones((2, 3))}
    second = {"scores": first["scores"], "map": np.ones((3, 2))}
    assert of_each(first, second) == {"scores": 0, "extra": np.inf, "map": np.inf}


def test_a_bias_that_a_normalisation_cancels_is_no_suspect_but_that_of_a_faint_layer_is():
    sizes = {"conv.weight": 1.0, "conv.bias": 1e-6, "faint.weight": 1e-9, "faint.bias": 1e-9}
    first = {name: np.full(4, size) for name, size in sizes.items()}
    found = of_gradients(first, first | {"conv.bias": np.zeros(4), "faint.bias": np.zeros(4)})
    assert [name for name, each in found.items() if each] == ["faint.bias"]


def test_two_plain_modules_can_be_compared(twinstep):
    """Flax's GELU is the approximate one by default, and torch's is not."""
    arguments = ["parity", f"--config-dir={CHECKOUT}/docs/tutorial", "+experiment=torch_spirals"]
    assert "--twin" in twinstep(*arguments[:2], "+experiment=flax_spirals", expect=2)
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


def test_a_flax_variable_may_be_a_buffer_that_torch_does_not_save():
    torch = ModuleSpec({}, {}, frozenset(), optional=frozenset({"table"}))
    assert in_tensors(torch, ModuleSpec({}, {"table": (4,)}, frozenset())) is None
    assert in_tensors(torch, ModuleSpec({}, {"other": (4,)}, frozenset()))
