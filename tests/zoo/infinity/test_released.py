"""`convert`, on the reference weights saved in each of the original's forms."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import infinity_cases as cases
from infinity_cases import REFERENCE
from twinstep import UsageError
from twinstep_zoo.infinity import BitTokenizer, Infinity
from twinstep_zoo.infinity.released import canonical_names


def state(name):
    return {key: torch.tensor(each) for key, each in REFERENCE.tensors(name).items()}


@pytest.fixture
def release(tmp_path):
    torch.save({"vae": state("tokenizer")}, tmp_path / "infinity_vae_d8.pth")
    torch.save(state("transformer"), tmp_path / "flat.pth")
    return tmp_path


def assert_reference(found):
    assert found.keys() == cases.weights().keys()
    for name, expected in cases.weights().items():
        np.testing.assert_array_equal(found[name], expected, strict=True, err_msg=name)


def test_a_release_becomes_a_complete_export(release, twinstep):
    twinstep("convert", "infinity", release / "flat.pth", "-o", "out")
    assert_reference(load_file(release / "out/model.safetensors"))
    model, expected = (
        json.loads((release / "out/model.json").read_text())["model"],
        cases.settings(),
    )
    for key in ("width", "depth", "heads", "text_dim", "text_length"):
        assert model[key] == expected[key]
    assert model["tokenizer"].items() >= expected["tokenizer"].items()


@pytest.mark.parametrize("form", ["checkpoint", "sharded"])
def test_other_forms_give_the_same_weights(form, release):
    path, weights = release / form, REFERENCE.tensors("transformer")
    if form == "checkpoint":
        raw = {name: each * 0 for name, each in state("transformer").items()}
        torch.save({"trainer": {"gpt_fsdp": raw, "gpt_ema_fsdp": state("transformer")}}, path)
    else:
        path.mkdir()
        places = {name: f"{n % 2}.safetensors" for n, name in enumerate(weights)}
        for shard in set(places.values()):
            save_file(
                {name: each for name, each in weights.items() if places[name] == shard},
                path / shard,
            )
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_reference({name: each.read() for name, each in Infinity.convert(path).weights.items()})


def test_chunks_of_several_blocks_are_numbered_through():
    names = [f"block_chunks.{c}.module.{n}.ada_gss" for c in range(2) for n in range(3)]
    assert list(canonical_names(dict.fromkeys(names))) == [f"blocks.{n}.ada_gss" for n in range(6)]


def test_a_tokenizer_may_lack_the_extra_level_of_names(release):
    bare = {
        n.replace(".conv.", ".", 1).replace(".norm.", "."): t for n, t in state("tokenizer").items()
    }
    torch.save({"vae": bare}, release / "bare.pth")
    first, second = (BitTokenizer.convert(release / n) for n in ("infinity_vae_d8.pth", "bare.pth"))
    assert (first.definition, first.weights.keys()) == (second.definition, second.weights.keys())


def test_missing_weights_and_a_missing_tokenizer_are_refused(release):
    torch.save(
        {n: t for n, t in state("transformer").items() if n != "pos_start"}, release / "part.pth"
    )
    with pytest.raises(UsageError, match="do not fit the model: pos_start"):
        Infinity.convert(release / "part.pth")
    with pytest.raises(UsageError, match="holds no dictionary of tensors"):
        Infinity.convert(release / "infinity_vae_d8.pth")
    torch.save(state("tokenizer"), release / "other.pth")
    with pytest.raises(UsageError, match="is not an Infinity transformer"):
        Infinity.convert(release / "other.pth")
    with pytest.raises(UsageError, match="is not an Infinity tokenizer"):
        BitTokenizer.convert(release / "flat.pth")
    (release / "infinity_vae_d8.pth").unlink()
    with pytest.raises(UsageError, match="needs its tokenizer beside it"):
        Infinity.convert(release / "flat.pth")
