"""Weights that are read or drawn one tensor at a time must be those of transformers itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrained import colours, experiment, loaded, reviews, saved, tiny
from twinstep import UsageError
from twinstep.weights import Lazy
from twinstep_lightning.modules import filled

PROSE = "model=causal_lm", "dataset=prose", "dataset.length=32", "schedule.steps=1"


def network_of(*overrides):
    return experiment(*overrides).for_data


def at_step_0(network):
    shapes = {name: tuple(each.shape) for name, each in network.build().named_parameters()}
    given = network.initial_weights() | network.fixed_weights()
    rng = np.random.default_rng(0)
    drawn = {n: Lazy.of(network.initial(n, s, rng)) for n, s in shapes.items() if n not in given}
    return filled(network.build, drawn | given)


def assert_same_tensors(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral", "gpt_neox"])
def test_shards_in_bf16_load_as_from_pretrained_loads_them(tmp_path, kind):
    folder = saved(tmp_path, kind, dtype=torch.bfloat16, shard="10kB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    found = at_step_0(network_of(*PROSE, f"model.pretrained={folder}"))
    assert_same_tensors(found, loaded("CausalLM", folder, dtype=torch.float32))


def test_an_old_pickle_without_the_base_prefix_loads(tmp_path):
    folder = saved(tmp_path, "gpt2")
    expected = loaded("CausalLM", folder)
    torch.save(expected.transformer.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    assert_same_tensors(at_step_0(network_of(*PROSE, f"model.pretrained={folder}")), expected)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_only_the_head_of_an_image_classifier_is_new(tmp_path, kind, capsys):
    folder, root = saved(tmp_path / kind, kind), colours(tmp_path / "colours", 4)
    data = "dataset=image_folder", f"dataset.root={root}", "dataset.image_size=16"
    found = at_step_0(
        network_of(
            "model=image_classifier", f"model.pretrained={folder}", *data, "schedule.steps=1"
        )
    )
    assert_same_tensors(found.base_model, loaded("ImageClassification", folder).base_model)
    assert found.config.id2label == {0: "blue", 1: "green", 2: "red"}
    assert "New: classifier" in capsys.readouterr().out


def test_lora_starts_as_the_pretrained_model_and_fixes_all_but_adapters_and_head(tmp_path):
    folder, table = saved(tmp_path / "bert", "bert"), reviews(tmp_path / "reviews.csv")
    network = network_of(
        *("model=text_classifier", f"model.pretrained={folder}", "model.lora.rank=2"),
        *("dataset=table", f"dataset.root={table}", "dataset.target=mood", "model.length=64"),
        "schedule.steps=1",
    )
    found, tokens = at_step_0(network), torch.arange(12).view(2, 6)
    trained = {n for n, each in found.named_parameters() if each.requires_grad}
    assert trained == {n for n, _ in found.named_parameters()} - set(network.fixed)
    heads = {name.rpartition(".")[0] for name in trained if "lora_" not in name}
    assert heads == {"classifier", "bert.pooler.dense"}
    assert sum("lora_A" in name for name in trained) == 2 * 6
    torch.testing.assert_close(found.bert(tokens)[0], loaded("MaskedLM", folder).bert(tokens)[0])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_drawn_values_follow_the_architectures_own_initialiser(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 1} if kind == "llama" else {}
    settings = (f"+model.config.{key}={value}" for key, value in sizes.items())
    found = at_step_0(network_of(*PROSE, f"+model.config.model_type={kind}", *settings))
    expected = dict(tiny(kind, **sizes).named_parameters())
    for name, each in expected.items():
        ours = found.get_parameter(name)
        assert ours.mean().item() == pytest.approx(each.mean().item(), abs=3e-3), name
        assert ours.std().item() == pytest.approx(each.std().item(), rel=0.1), name


def edited(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def configured(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


SPOILT = {
    "model.norm.weight is missing there": lambda f: edited(f, lambda t: t.pop("model.norm.weight")),
    "tie_word_embeddings=false": lambda f: edited(
        f, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 1})
    ),
    r"\(32, 16\) there and \(48, 16\) here": lambda f: configured(f, intermediate_size=48),
    "it is quantised": lambda f: configured(f, quantization_config={"quant_method": "gptq"}),
    "has no model_type homemade": lambda f: configured(f, model_type="homemade"),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "not a readable safetensors": lambda f: (f / "model.safetensors").write_text("version 1"),
    "260 tokens, and the model only 100": lambda f: configured(f, vocab_size=100),
}


@pytest.mark.parametrize("message", SPOILT)
def test_weights_that_would_load_wrongly_are_refused(tmp_path, message):
    SPOILT[message](folder := saved(tmp_path, "llama"))
    with pytest.raises(UsageError, match=message):
        network_of(*PROSE, f"model.pretrained={folder}").initial_weights()


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("bert", "seed=0", "is an encoder"),
        ("gpt2", "dataset.length=65", "dataset.length=65 is past the model's context of 64"),
        ("gpt2", "+model.config.n_layers=1", "Did you mean model.config.n_layer"),
        ("gpt2", "+model.config.model_type=llama", "decided by model.pretrained"),
        ("gpt2", "model.lora.alpha=4", "no effect without model.lora.rank"),
        ("gpt2", "model.lora={rank:2,targets:[c_atn]}", "Did you mean c_attn"),
        ("gpt2", "dataset.tokenizer=null", "a token of each byte"),
        ("gpt2", f"model.samples=[{'x' * 65}]", "65 tokens, which is past the model's context"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(tmp_path, kind, override, message):
    with pytest.raises(UsageError, match=message):
        network_of(*PROSE, f"model.pretrained={saved(tmp_path, kind)}", override).build()


def test_a_picture_size_that_the_model_cannot_take_is_refused(tmp_path):
    folder, root = saved(tmp_path / "vit", "vit"), colours(tmp_path / "colours", 4)
    data = "dataset=image_folder", f"dataset.root={root}", "dataset.image_size=24"
    with pytest.raises(UsageError, match=r"Use dataset\.image_size=16"):
        network_of(
            "model=image_classifier", f"model.pretrained={folder}", *data, "schedule.steps=1"
        )
