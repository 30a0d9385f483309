"""T5 inside the step, cached codes and FID, in whole runs. The host's own way is the yardstick."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from commands import assert_same, train
from infinity_runs import TOKENIZER, tiny

BACKENDS = [
    pytest.param("lightning", marks=pytest.mark.system),
    pytest.param("jax", marks=pytest.mark.learn),
]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    import torch
    import transformers

    path = tmp_path_factory.mktemp("fid") / "tiny"
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_attention_heads=1, **sizes)
    config.hidden_size, config.initializer_range = 4, 0.5
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.ViTForImageClassification(config).save_pretrained(path)
    moments = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (path / "preprocessor_config.json").write_text(json.dumps(moments))
    return path


@pytest.mark.parametrize("name", BACKENDS)
def test_two_resumed_ranks_on_the_fast_paths_match_one_without(
    name, folder, classifier, trained, tmp_path
):
    arguments = tiny(
        trained(*TOKENIZER).path,
        f"backend={name}",
        f"model.text_encoder={folder}",
        "model={text_dim:8,text_cache:false}",
        "eval.batch_size=4",
        f"+eval.evaluators.fid={{_target_:twinstep_zoo.infinity.fid.Fid,features:{classifier}}}",
    )
    fast = (
        "model={text_device:auto,code_cache:true}",
        f"model.code_cache_dir={tmp_path}",
        "backend={devices:2,sharding:fsdp,activation_checkpointing:true}",
    )
    plain = train(tmp_path / "plain", *arguments)
    train(tmp_path / "fast", *arguments, "run.stop_at=3", *fast)
    run = train(tmp_path / "fast", *arguments, *fast)
    assert len(list(tmp_path.glob("codes/*/*.npy"))) == 2
    assert_same(run, plain, 1e-4)
    metrics = run.summary["metrics"]
    assert metrics["eval/fid_pictures"] == 6 and 0 < metrics["eval/fid_tiny"] < np.inf


@pytest.mark.system
def test_a_run_does_not_turn_to_the_codes_of_a_replaced_tokenizer(trained, tmp_path):
    tokenizer = shutil.copytree(trained(*TOKENIZER).path / "export", tmp_path / "tokenizer")
    arguments = tiny(tokenizer, "backend=lightning")
    train(tmp_path / "run", *arguments, "run.stop_at=1")
    for file in tokenizer.glob("*.safetensors"):
        save_file({name: each * 2 for name, each in load_file(file).items()}, file)
    cached = "model.code_cache=true", f"model.code_cache_dir={tmp_path}"
    said = train(tmp_path / "run", *arguments, *cached, expect=2).output
    assert "has changed since this run began: what model.tokenizer_from names" in said
