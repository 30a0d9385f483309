"""Weights that are read or drawn one tensor at a time must be those of transformers itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrained import LAYERS, TINY, colours, experiment, loaded, reviews, saved, tiny
from twinstep import UsageError
from twinstep.settings import to_dict
from twinstep.weights import Lazy
from twinstep_lightning.modules import filled
from twinstep_zoo.huggingface import prompts
from twinstep_zoo.text.dataset import Text
from twinstep_zoo.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.system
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


def classifier_of(folder, table, *more):
    data = "dataset=table", f"dataset.root={table}", "dataset.target=mood", "schedule.steps=1"
    return network_of(
        "model=text_classifier", f"model.pretrained={folder}", "model.length=64", *data, *more
    )


@pytest.mark.parametrize("last", ["BAD", "awful"])
def test_a_pretrained_head_follows_its_class_names_or_is_drawn_anew(tmp_path, last):
    folder, names = saved(tmp_path / "bert", "bert"), {0: "Good", 1: "so-so", 2: last}
    theirs = loaded("SequenceClassification", folder, id2label=names)
    theirs.save_pretrained(folder)
    taken = classifier_of(folder, reviews(tmp_path / "reviews.csv")).initial_weights()
    if last == "awful":
        assert "classifier.weight" not in taken and "bert.pooler.dense.weight" in taken
    else:
        expected = theirs.classifier.weight.detach()[[2, 0, 1]]  # bad, good, so-so
        np.testing.assert_array_equal(taken["classifier.weight"].read(), expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.columns=[review,Mood]", "the answer itself"),
        ("+model.config.problem_type=multi_label_classification", "follows from the data"),
    ],
)
def test_settings_that_a_classifier_would_ignore_or_cheat_by_are_refused(
    tmp_path, override, message
):
    with pytest.raises(UsageError, match=message):
        classifier_of(saved(tmp_path / "bert", "bert"), reviews(tmp_path / "reviews.csv"), override)


def test_trained_weights_refuse_settings_that_are_in_their_facts():
    facts = experiment(*PROSE).facts
    with pytest.raises(UsageError, match=r"model\.dropout was settled in training"):
        experiment(*PROSE, "model.dropout=0.5").model.for_data(facts)


@pytest.mark.parametrize("kind", ["xlm", "xlnet", "electra"])
def test_no_encoder_passes_for_a_causal_model(kind):
    with pytest.raises(UsageError, match="is an encoder"):
        network_of(*PROSE, f"+model.config.model_type={kind}")


@pytest.mark.parametrize("kind", ["falcon", "mamba", "mobilenet_v1"])
def test_the_default_adapters_all_get_a_gradient(tmp_path, kind):
    command, inputs = PROSE, torch.arange(8)[None]
    if kind == "mobilenet_v1":
        data = "dataset=image_folder", f"dataset.root={colours(tmp_path / 'colours', 4)}"
        command = "model=image_classifier", *data, "dataset.image_size=16", "schedule.steps=1"
        inputs = torch.rand(2, 3, 16, 16)
    folder = saved(tmp_path / kind, kind)
    found = at_step_0(network_of(*command, f"model.pretrained={folder}", "model.lora.rank=2"))
    found(inputs).logits.sum().backward()
    adapters = [each for name, each in found.named_parameters() if "lora_B" in name]
    assert adapters and all(each.grad is not None for each in adapters)


def test_init_from_refuses_adapters_of_another_base_or_scale(tmp_path):
    def adapted(folder, *more):
        return experiment(*PROSE, f"model.pretrained={folder}", "model.lora.rank=2", *more)

    first = adapted(saved(tmp_path / "one", "gpt2"))
    card = {"facts": first.facts, "model": to_dict(first.config.model)}
    first.for_data.check_origin(card, first.facts)
    with pytest.raises(UsageError, match="has other weights"):
        adapted(saved(tmp_path / "two", "gpt2", seed=1)).for_data.check_origin(card, {})
    with pytest.raises(UsageError, match=r"need model\.lora\.alpha=4"):
        adapted(tmp_path / "one", "model.lora.alpha=64").for_data.check_origin(card, {})


def test_a_folder_is_stored_by_its_absolute_path_and_a_hub_name_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    for name, expected in {"mine": str(tmp_path / "mine"), "some/model": "some/model"}.items():
        stored = to_dict(experiment(*PROSE, f"model.pretrained={name}").config)
        assert stored["model"]["pretrained"] == stored["dataset"]["tokenizer"] == expected


def test_an_export_says_if_autotokenizer_would_replace_its_tokenizer(tmp_path, capsys):
    for kind in ("llama", "qwen2"):
        settings = TINY["llama"][1].keys() & {*LAYERS, "intermediate_size", "num_key_value_heads"}
        sizes = (f"+model.config.{key}={TINY['llama'][1][key]}" for key in settings)
        ours = experiment(*PROSE, f"+model.config.model_type={kind}", *sizes)
        tensors = at_step_0(ours.for_data).named_parameters()
        weights = {name: Lazy.of(each.detach().numpy()) for name, each in tensors}
        ours.model.export_as("huggingface", weights, ours.facts, tmp_path / kind)
        assert ("OTHER TOKENS" in capsys.readouterr().err) == (kind == "qwen2")


def test_predict_lays_an_instruction_out_as_training_did(tmp_path):
    (tokenizer := load_tokenizer(None)).chat_template = None
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    record = {"instruction": "Say it", "input": "hi", "system": "Be brief", "output": "HI"}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    data = Text(root=str(file), tokenizer=str(tmp_path / "tokenizer"), val_fraction=0).open()
    [prompt] = prompts.read_prompts([str(file)])
    assert [prompts.encoded(prompt, tokenizer, data.facts, None)] == prompts.held_out(data.train, 1)
