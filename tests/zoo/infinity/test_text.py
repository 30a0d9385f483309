import json

import numpy as np
import pytest

from twinstep import UsageError
from twinstep.config.validation import from_dict
from twinstep.contracts.data import Data
from twinstep.data.captions import encode_captions
from twinstep.data.in_memory import Arrays
from twinstep.host.parts import Part, PartDone, as_part
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.sampling import check_prompts
from twinstep_zoo.infinity.text import padded, t5
from twinstep_zoo.infinity.text.hashed import HashedWords

CAPTIONS = ["a red apple", "apple", "a red red red red red apple"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A whole T5 of three words, saved as the hub's are."""
    import tokenizers
    import transformers

    words = [(word, 0.0) for word in ("<pad>", "</s>", "<unk>", "▁a", "▁red", "▁apple")]
    path, core = (
        tmp_path_factory.mktemp("t5"),
        tokenizers.Tokenizer(tokenizers.models.Unigram(words, 2)),
    )
    core.save(str(path / "tokenizer.json"))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=6, feed_forward_proj="gated-gelu", **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(path)
    return path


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
