import functools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from pictures import configured, noise, write
from twinstep import Draws, UsageError
from twinstep.config.validation import from_dict
from twinstep.contracts.data import Data
from twinstep.data.captions import encode_captions
from twinstep.data.in_memory import Arrays
from twinstep.host.parts import Part, PartDone, as_part
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.sampling import check_prompts
from twinstep_zoo.infinity.text import padded, t5, t5_weights
from twinstep_zoo.infinity.text.hashed import HashedWords

CAPTIONS = ["a red apple", "apple", "a red red red red red apple"]


def model_with(encoder, **changes):
    return from_dict(Infinity, {"text_encoder": str(encoder), "text_length": 6, **changes}, "model")


def test_features_are_those_of_transformers_on_a_padded_batch(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(CAPTIONS, padding=True, truncation=True, max_length=6, return_tensors="pt")
    hidden = transformers.T5EncoderModel.from_pretrained(folder)(**tokens).last_hidden_state
    features, lengths = padded(model_with(folder).encoder, CAPTIONS, 6)
    assert lengths.tolist() == [4, 2, 6]
    np.testing.assert_allclose(
        features, (hidden * tokens.attention_mask[..., None]).detach(), atol=1e-5
    )


def test_a_filled_cache_spares_the_encoder_and_mends_a_damaged_file(folder, tmp_path, monkeypatch):
    source = Arrays({"caption": encode_captions(CAPTIONS, 32)})
    data = Data(source, None, "abc", {"image_size": [16, 16]})
    model = model_with(folder, text_cache_dir=str(tmp_path))
    model.prepare_data(data)
    expected = padded(model.encoder, CAPTIONS, 6)[0]
    (damaged, *others) = tmp_path.glob("text/*/*/*.npy")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert len(others) == 2
    np.testing.assert_array_equal(padded(model.cached_encoder, CAPTIONS, 6)[0], expected)
    monkeypatch.setattr(t5, "_model", None)
    again = model_with(folder, text_cache_dir=str(tmp_path))
    again.prepare_data(data)
    np.testing.assert_array_equal(padded(again.cached_encoder, CAPTIONS, 6)[0], expected)
    assert model_with(folder, text_length=5).encoder.identity != model.encoder.identity


def test_tasks_share_the_captions(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("twinstep_zoo.infinity.text.cache._AT_ONCE", 1)
    source = Arrays({"caption": encode_captions(CAPTIONS, 32)})
    data = Data(source, None, "abc", {"image_size": [16, 16]})
    model = model_with(folder, text_cache_dir=str(tmp_path))
    with pytest.raises(PartDone), as_part(Part(0, 2)):
        model.prepare_data(data)
    assert len(list(tmp_path.glob("text/*/*/*.npy"))) == 2
    with as_part(Part(1, 2)):
        model.prepare_data(data)
    assert [len(list(tmp_path.glob(f"text/*/{p}"))) for p in ("*/*.npy", "*.done")] == [3, 1]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_encoding_one_at_a_time_is_warned_of(device, cache, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("twinstep_zoo.infinity.text.cache._AT_ONCE", 1)
    source = Arrays({"caption": encode_captions(CAPTIONS * 2, 32)})
    model = model_with(folder, text_cache_dir=str(tmp_path), text_device=device, text_cache=cache)
    model.prepare_data(Data(source, None, "abc", {"image_size": [16, 16]}))
    assert ("add model.text_device=auto" in capsys.readouterr().err) == (device == "cpu")


@pytest.mark.parametrize("free", [255, 256])
def test_a_cache_that_would_fill_the_disk_is_warned_of(free, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("twinstep_zoo.infinity.text.cache._AT_ONCE", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    source = Arrays({"caption": encode_captions(CAPTIONS, 32)})
    model = model_with(folder, text_cache_dir=str(tmp_path))
    model.prepare_data(Data(source, None, "abc", {"image_size": [16, 16]}))
    # The first caption has 4 tokens of 8 channels, and two more captions are to come.
    assert ("MAY FILL UP" in capsys.readouterr().err) == (free < 2 * 4 * 8 * 4)


def test_batches_give_a_caption_the_same_bits_among_any_others(folder, monkeypatch):
    batched, shapes, run = (
        model_with(folder, text_device="auto", text_length=20).encoder,
        [],
        t5.T5._run,
    )
    monkeypatch.setattr(t5.T5, "_run", lambda *given: shapes.append(given[2]) or run(*given))
    captions = [*CAPTIONS, "red", "a " * 12]
    with batched.in_bulk() as encode_all:
        together = dict(encode_all(captions))
    assert shapes == [(32, 8), (16, 16)]
    for caption in captions:
        np.testing.assert_array_equal(together[caption], batched.encode(caption))
        alone = model_with(folder, text_length=20).encoder.encode(caption)
        np.testing.assert_allclose(together[caption], alone, atol=1e-5)


def test_the_cache_is_filled_with_every_caption_that_a_record_can_draw(
    folder, tmp_path, monkeypatch
):
    record = {"image_path": "a.png", "h_div_w": 1, "long_caption_type": "model", "text": "red"}
    record["long_caption"] = "a. red. apple. a red. red apple"
    write(tmp_path / "data", {"1.000_1.jsonl": json.dumps(record), "a.png": noise(0, 9, 9)})
    places = f"root={tmp_path / 'data'}", f"cache={tmp_path}"
    data = configured("infinity_records", *places, "image_size=16").open()
    model = model_with(folder, text_cache_dir=str(tmp_path), text_device="auto")
    source = model.prepare_data(data).train
    assert len(list(tmp_path.glob("text/*/*/*.npy"))) == 4
    monkeypatch.setattr(t5, "_model", None)
    draws = Draws(1, "train", 0, np.arange(100))
    batch = model.prepare(source.read(np.zeros(100, int), draws), draws, "train")
    assert len(np.unique(batch["text"], axis=0)) > 1


def in_twin(backend, model, captions):
    shape, length = model.t5_in_step, model.text_length
    weights = {name.removeprefix("t5."): each for name, each in model.fixed_weights().items()}
    given = padded(model.encoder, captions, length)
    if backend == "jax":
        from flax import nnx

        from twinstep_jax.modules import filled
        from twinstep_zoo.infinity.text.flax_t5 import T5Encoder

        encoder = filled(functools.partial(T5Encoder, shape, length), weights)
        return np.asarray(nnx.jit(T5Encoder.__call__)(encoder, *given))
    import torch

    from twinstep_lightning.modules import filled
    from twinstep_zoo.infinity.text.torch_t5 import T5Encoder

    encoder = filled(functools.partial(T5Encoder, shape, length), weights)
    return encoder(*map(torch.tensor, given)).numpy()


@pytest.mark.parametrize("kind", ["gated-gelu", "relu"])
def test_the_twins_encode_as_transformers_does(backend, kind, folder, tmp_path):
    import transformers

    sizes = {"d_model": 8, "d_kv": 3, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=6, feed_forward_proj=kind, **sizes)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path, max_shard_size=2000)
    assert (tmp_path / "model.safetensors.index.json").exists()
    shutil.copy(folder / "tokenizer.json", tmp_path)
    model = model_with(tmp_path, text_length=150, text_device="auto", text_cache=False)
    captions = [*CAPTIONS, "a red red apple " * 40]
    expected = padded(model_with(tmp_path, text_length=150).encoder, captions, 150)[0]
    np.testing.assert_allclose(in_twin(backend, model, captions), expected, atol=2e-5)


@pytest.mark.learn
def test_the_twins_encode_as_flan_t5_does(backend):
    name, captions = "google/flan-t5-small", ["A red apple.", "Zwölf Äpfel im Schnee, " * 40]
    model = model_with(name, text_length=512, text_device="auto", text_cache=False)
    assert model.t5_in_step == t5_weights.shape_of(str(t5.folder_of(name)))
    expected = padded(model_with(name, text_length=512).encoder, captions, 512)[0]
    np.testing.assert_allclose(in_twin(backend, model, captions), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([], "is no T5"),
        (["config.json", "model.safetensors"], "has no tokenizer.json"),
        (["config.json", "tokenizer.json"], "cannot be loaded as a T5"),
    ],
)
def test_an_incomplete_encoder_is_refused(kept, message, folder, tmp_path):
    for name in kept:
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    with pytest.raises(UsageError, match=message):
        model_with(tmp_path).encoder.encode("apple")


def test_an_encoder_with_missing_weights_or_another_width_is_refused(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text()) | {"num_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="lacks weights"):
        model_with(tmp_path).encoder.encode("apple")
    with pytest.raises(UsageError, match=r"lacks weights, such as encoder\.block\.1"):
        model_with(tmp_path, text_device="auto", text_cache=False).fixed_weights()
    with pytest.raises(UsageError, match=r"width 8, but model\.text_dim is 9"):
        model_with(folder, text_dim=9).encoder.encode("apple")
    with pytest.raises(UsageError, match="not builtin, a folder, or a hub's"):
        model_with(tmp_path / "absent").encoder.encode("apple")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(" \n", "is empty"), (CAPTIONS[2], "has 8 tokens, .* at most 6"), ("caf\udce9", "not UTF-8")],
)
def test_a_prompt_that_cannot_be_read_whole_is_refused(prompt, message, folder):
    model = model_with(folder)
    with pytest.raises(UsageError, match=message):
        check_prompts(model, model.encoder, ["apple", prompt])


def test_the_built_in_encoder_ignores_case_and_sees_spelling_and_order():
    encode = HashedWords(512, 4).encode
    np.testing.assert_array_equal(encode("Red  HEART"), encode("red heart"))
    heart, hearts, tulip = encode("heart hearts tulip")
    assert heart @ hearts > abs(heart @ tulip) + 30
    assert (encode("red heart")[0] != encode("heart red")[1]).any()
    assert (len(encode("")), len(encode("a b, c d e"))) == (1, 4)


def test_the_built_in_vectors_never_change_under_an_export():
    assert HashedWords(4, 2).encode("a")[0].tolist() == [1.25, -0.75, 0.25, 0.25]
