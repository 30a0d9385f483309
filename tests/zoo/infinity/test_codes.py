"""The cache of codes, which stands in for pictures and the tokenizer's encoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pictures import configured, noise, write
from twinstep import Draws, UsageError
from twinstep.config.validation import from_dict
from twinstep.host.parts import Part, PartDone, as_part
from twinstep_zoo.infinity import Infinity, codes
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.infinity.tokenizer.torch_autoencoder import Autoencoder

SHAPE = {"bits": 4, "base_channels": 4, "groups": 2, "encoder_mult": [1], "decoder_mult": [1]}
WIDE = np.array([5, 1, 3])


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(codes, "CHUNK", 2)
    for n in range(6):
        write(tmp_path / "data", {f"{n}.png": noise(n, 9, 9 + 9 * (n % 2)), f"{n}.txt": f"n {n}"})

    def call(*overrides, nudge=0.0, **changes):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            call.tokenizer = Autoencoder(from_dict(TokenizerShape, SHAPE)).requires_grad_(False)
        call.tokenizer.encoder.conv_out.weight[-1, -1, -1, -1] += nudge
        torch.save({"vae": call.tokenizer.state_dict()}, file := tmp_path / f"{nudge}.pth")
        settings = {"text_encoder": "builtin", "tokenizer": SHAPE, "ratios": [0.5, 1.0]}
        cache = {"code_cache": True, "code_cache_dir": str(tmp_path), "tokenizer_from": str(file)}
        places = f"root={tmp_path / 'data'}", f"cache={tmp_path}"
        fixed = "image_size=4", "val_fraction=0", "augment=false"
        call.data = configured("captioned", *places, *fixed, *overrides).open()
        call.model = from_dict(Infinity, settings | cache | changes, "model")
        return call.model.prepare_data(call.data)

    return call


def read(source, indices):
    return source.read(indices, Draws(0, "train", 0, indices))


def test_a_batch_has_the_encoders_output_and_reads_no_picture(prepared, tmp_path, monkeypatch):
    data = prepared()
    model = replace(prepared.model, code_cache=False, code_cache_dir=None)
    plain = model.prepare_data(prepared.data)
    expected = read(plain.train, WIDE)
    code = prepared.tokenizer.encoder(torch.tensor(expected.pop("image")) / 127.5 - 1)
    monkeypatch.setattr(codes, "_encoder", None)
    again = prepared().train
    for picture in tmp_path.glob("data/*.png"):
        picture.unlink()
    found = read(again, WIDE)
    np.testing.assert_allclose(found.pop("code"), code, atol=1e-6)
    np.testing.assert_equal(found, expected)
    assert data.fingerprint == plain.fingerprint


def test_other_weights_or_preprocessing_get_another_cache(prepared):
    found = prepared(), prepared(nudge=1e-3), prepared("resize=lanczos"), prepared("image_size=6")
    assert len({each.train.folder for each in found}) == 4
    assert found[0].parts != found[1].parts


def test_tasks_share_the_pictures_and_a_damaged_file_is_named(prepared, tmp_path):
    with pytest.raises(PartDone), as_part(Part(0, 2)):
        prepared(ratios=[1.0])
    assert len(list(tmp_path.glob("codes/*/*.npy"))) == 2
    with as_part(Part(1, 2)):
        source = prepared(ratios=[1.0]).train
    whole = prepared(ratios=[1.0], code_cache_dir=str(tmp_path / "whole")).train
    np.testing.assert_equal(read(source, np.arange(6)), read(whole, np.arange(6)))
    source.file(0, 2).write_bytes(source.file(0, 2).read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"0-2\.npy cannot be read"):
        read(source, WIDE)


def test_a_damaged_picture_is_skipped_or_refused_as_without_the_cache(prepared, tmp_path):
    picture = tmp_path / "data/3.png"
    picture.write_bytes(picture.read_bytes()[:-200])
    assert read(prepared("skip_damaged=true").train, WIDE)["weight"].tolist() == [1, 1, 0]
    with pytest.raises(UsageError, match=r"3\.png .*skip_damaged=true"):
        read(prepared().train, WIDE)


def test_what_cannot_be_cached_is_refused(prepared):
    with pytest.raises(UsageError, match=r"dataset\.augment=false"):
        prepared("augment=true")
    with pytest.raises(UsageError, match=r"needs model\.tokenizer_from"):
        prepared(tokenizer_from=None)
    with pytest.raises(UsageError, match="streamed shards"):
        codes.with_cached_codes(prepared.model, replace(prepared.data, stream=True), "lightning")
