"""`convert splice` on the port's checkpoints, with the sizes that the port trains."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from splice_cases import write_checkpoint
from twinstep import UsageError
from twinstep_zoo.splice import SpliceCnn, SpliceTransformer


def dense(name, *shape, bias=None):
    rng = np.random.default_rng(list(name.encode()))
    arrays = {"kernel": rng.normal(size=shape), "bias": rng.normal(size=bias or shape[-1:])}
    return {f"params/{name}/{k}": a.astype(ml_dtypes.bfloat16) for k, a in arrays.items()}


def norm(name):
    return {f"params/{name}/{leaf}": np.ones(4, np.float32) for leaf in ("scale", "bias")}


def cnn(sizes):
    found = dense("init_conv", 1, 4, 4) | dense("init_skip", 1, 4, 4) | dense("cls_final", 1, 4, 3)
    for number, size in enumerate(sizes):
        found |= dense(f"dense{number // 4}", 1, 4, 4)
        for layer in (0, 3):
            name = f"residual{number}/net/layers_{layer}"
            found |= norm(name) | dense(f"residual{number}/net/layers_{layer + 2}", size, 4, 4)
            found |= {f"batch_stats/{name}/{k}": np.ones(4, np.float32) for k in ("mean", "var")}
    return found


def transformer(positions):
    found = dense("token_emb", 4, 4) | norm("ln") | dense("head", 4, 3)
    found["params/pos_embedding"] = np.ones((1, positions, 4), np.float32)
    block = "transformer/layers_0"
    for name in ("query", "key", "value"):
        found |= dense(f"{block}/attention/{name}", 4, 4, 1, bias=(4, 1))
    found |= dense(f"{block}/attention/out", 4, 1, 4) | norm(f"{block}/ln1") | norm(f"{block}/ln2")
    return found | dense(f"{block}/mlp/layers_0", 4, 16) | dense(f"{block}/mlp/layers_2", 16, 4)


def test_a_run_gives_its_highest_epoch_and_says_what_it_assumes(tmp_path, capsys):
    last = cnn([11] * 8 + [21] * 4)
    write_checkpoint(tmp_path / "checkpoints/checkpoint_10", last)
    for name in ("checkpoint_9", "checkpoint_tmp"):
        write_checkpoint(tmp_path / "checkpoints" / name, cnn([11] * 4))
    for path in ("", "checkpoints", "checkpoints/checkpoint_10"):
        converted = SpliceTransformer.convert(tmp_path / path)
        assert converted.definition == SpliceCnn(context=2000, width=4, variant="port")
        assert "the port's for 2,000 bases of context" in capsys.readouterr().out
    expected = last["params/residual11/net/layers_5/kernel"].astype(np.float32).T
    found = converted.weights["trunk.units.11.conv2.weight"].read()
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_transformer_without_batch_norm_has_the_ports_window(tmp_path, capsys):
    write_checkpoint(tmp_path / "checkpoint_1", transformer(7000))
    converted = SpliceCnn.convert(tmp_path)
    assert converted.definition == SpliceTransformer(context=2000, width=4, heads=4)
    assert converted.facts == {"window": 5000, "max_context": 2000}
    assert "leaves 2,000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tensors", "given", "cause"),
    [
        (cnn([3, 5]), {}, "Add model.dilations=[…]"),
        (cnn([11] * 4), {"dilations": [1]}, "with one for each unit"),
        (transformer(36), {}, "Add model.context=…"),
        (transformer(36), {"context": 36}, "with a smaller number"),
        (transformer(36), {"context": 12, "heads": 2}, "has heads=4"),
        ({k: v for k, v in cnn([11] * 4).items() if "batch_stats" not in k}, {}, "running_mean"),
        (dense("other", 2, 2), {}, "nor a whole checkpoint of the port"),
    ],
)
def test_what_a_checkpoint_does_not_tell_is_refused(tensors, given, cause, tmp_path):
    write_checkpoint(tmp_path / "checkpoint_0", tensors)
    with pytest.raises(UsageError, match=re.escape(cause)):
        SpliceCnn.convert_given(tmp_path, given)


def test_an_empty_folder_and_a_cut_file_are_refused(tmp_path):
    with pytest.raises(UsageError, match="has no file checkpoint_EPOCH"):
        SpliceCnn.convert(tmp_path)
    write_checkpoint(file := tmp_path / "checkpoint_0", cnn([11] * 4))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match="checkpoint_0 is not"):
        SpliceCnn.convert(tmp_path)


@pytest.mark.system
def test_the_command_takes_what_a_checkpoint_does_not_tell(twinstep, tmp_path):
    write_checkpoint(tmp_path / "run/checkpoints/checkpoint_0", tensors := cnn([3, 5]))
    twinstep("convert", "splice", "run", "-o", "out", "model.dilations=[1,3]")
    model = json.loads((tmp_path / "out/model.json").read_text())["model"]
    assert (model["context"], model["dilations"], model["variant"]) == (28, [1, 3], "port")
    assert len(load_file(tmp_path / "out/model.safetensors")) == len(tensors)
