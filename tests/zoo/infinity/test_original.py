"""`export --format original`, against the files that the original's own code wrote."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import infinity_cases as cases
from infinity_cases import CASE, REFERENCE
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.contracts.tensors import Lazy
from twinstep.model.plain import as_definition
from twinstep_zoo.infinity import BitTokenizer, Infinity, original

FACTS = {"image_size": [8, 8], "channels": 3}


def lazy(prefix=""):
    found = cases.weights().items()
    return {n.removeprefix(prefix): Lazy.of(each) for n, each in found if n.startswith(prefix)}


def assert_is(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        wanted = each.astype(np.float32) if each.dtype.kind == "f" else each
        np.testing.assert_array_equal(found[name].numpy(), wanted, strict=True, err_msg=name)


def assert_tokenizer(folder):
    (file,) = folder.glob("infinity_vae*.pth")
    whole = torch.load(file, weights_only=True)
    assert list(whole) == ["vae"]
    assert_is(whole["vae"], REFERENCE.tensors("tokenizer"))


@pytest.mark.reference
def test_the_transformer_has_the_originals_tensors_and_converts_back(tmp_path, monkeypatch, capsys):
    model = cases.definition(text_encoder="builtin", ratios=[1.0], max_scales=2)
    sizes = model.width, model.depth, model.heads
    monkeypatch.setitem(original._MODEL_TYPES, sizes, ("reference", CASE["model"]["chunks"]))
    model.export_as("original", lazy(), FACTS, tmp_path)
    found = torch.load(tmp_path / "infinity.pth", weights_only=True)
    assert_is(found, REFERENCE.tensors("transformer"))
    assert_tokenizer(tmp_path)
    assert "SCRIPT CANNOT USE infinity.pth" in capsys.readouterr().err
    assert "arguments" not in json.loads((tmp_path / "infinity.json").read_text())
    back = Infinity.convert(tmp_path)
    objective = {key: getattr(model, key) for key in cases.objective_settings(CASE["objective"])}
    assert (replace(back.definition, drop_path=model.drop_path, **objective), back.facts) == (
        model,
        FACTS,
    )
    assert_is({n: torch.tensor(each.read()) for n, each in back.weights.items()}, cases.weights())


@pytest.mark.reference
def test_the_tokenizer_has_the_originals_tensors_and_converts_back(tmp_path):
    model = BitTokenizer(tokenizer=replace(cases.definition().tokenizer, groups=2))
    critic = {"critic.0.weight": Lazy.of(np.zeros(1, np.float32))}
    model.export_as("original", lazy("tokenizer.") | critic, FACTS, tmp_path)
    assert_tokenizer(tmp_path)
    back = BitTokenizer.convert(tmp_path)
    assert (back.definition.tokenizer, back.facts) == (model.tokenizer, FACTS)


@pytest.mark.parametrize(
    ("preset", "kind", "last", "pn", "bits"),
    [
        ("125m", "layer12", "3.module.2", "0.06M", 32),
        ("361m", "layer16", "3.module.3", "0.06M", 32),
        ("940m", "layer24", "3.module.5", "0.06M", 32),
        ("2200m", "layer32", "3.module.7", "0.06M", 32),
        ("4700m", "layer40", "3.module.9", "0.06M", 32),
        ("2b_512", "2b", "7.module.3", "0.25M", 32),
        ("2b_1024", "2b", "7.module.3", "1M", 32),
        ("8b", "8b", "7.module.4", "0.06M", 14),
    ],
)
def test_a_published_size_gets_its_chunks_and_arguments(preset, kind, last, pn, bits, tmp_path):
    config = Composer().config([f"+experiment=infinity_{preset}", "dataset.root=absent"])
    model = as_definition(config.model)
    weights = {f"blocks.{model.depth - 1}.ada_gss": Lazy.of(np.zeros(1, np.float32))}
    model.export_as("original", weights, config.declared.facts, tmp_path)
    assert list(torch.load(tmp_path / "infinity.pth")) == [f"block_chunks.{last}.ada_gss"]
    expected = {
        "model_type": f"infinity_{kind}",
        "pn": pn,
        "vae_type": bits,
        "vae_path": f"infinity_vae_d{bits}.pth",
        "apply_spatial_patchify": int(preset == "8b"),
        "add_lvl_embeding_only_first_block": 1,
    }
    arguments = json.loads((tmp_path / "infinity.json").read_text())["arguments"]
    assert arguments.items() >= expected.items()


@pytest.mark.parametrize(
    ("changes", "side", "message"),
    [
        ({"heads": 32}, 256, "No model_type has the width/depth/heads 2048/32/32"),
        ({"text_length": 64}, 256, "text_length is 64"),
        ({"text_encoder": "builtin"}, 256, "built-in text encoder"),
        ({"text_encoder": "google/flan-t5-base"}, 256, "another number of heads"),
        ({"max_scales": 6}, 256, "has learned 6 scales"),
        ({}, 128, "a side of 8 tokens"),
        ({"patchify": True}, 512, "covers 32 pixels"),
        ({"tokenizer": {"bits": 12}}, 256, "has 12 bits"),
        ({"tokenizer": {"groups": 16}}, 256, "'groups': 16"),
    ],
)
def test_what_the_script_cannot_build_is_named(changes, side, message):
    model = cases.from_dict(Infinity, changes)
    (found,) = original.obstacles(model, {"image_size": [side, side]})
    assert message in found


def test_the_originals_files_start_a_run_as_they_are():
    model = cases.definition(tokenizer_from=str(REFERENCE.folder / "tokenizer.safetensors"))
    offered = {name: Lazy.of(each) for name, each in REFERENCE.tensors("transformer").items()}
    fresh = {n: Lazy.of(0 * each) for n, each in cases.weights().items()} | model.initial_weights()
    taken = model.adopt(offered, fresh)
    assert_is({n: torch.tensor(each.read()).float() for n, each in taken.items()}, cases.weights())
    with pytest.raises(UsageError, match="holds no tokenizer"):
        cases.definition().adopt(offered, fresh)


@pytest.mark.parametrize(("batch", "rate"), [(32, 7.5e-4), (256, 6e-3)])
def test_the_finetuning_rate_follows_the_batch(batch, rate, tmp_path):
    given = "dataset.root=absent", f"init_from={tmp_path}", f"schedule.batch_size={batch}"
    config = Composer().config(["+experiment=infinity_finetune", *given])
    assert config.optimizer.lr == pytest.approx(rate) and not config.schedule.phases
