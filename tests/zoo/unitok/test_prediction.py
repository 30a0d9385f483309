"""`predict` in this process, on a tiny model with random weights."""

import functools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from twinstep import UsageError
from twinstep.weights import Lazy
from twinstep_lightning import modules
from twinstep_zoo import bpe
from twinstep_zoo.unitok import UniTok
from twinstep_zoo.unitok.settings import Predicting, TextTower

MODEL = UniTok(
    widths=(4, 6, 16),
    depth=1,
    heads=2,
    embed_dim=8,
    code_width=8,
    codebooks=2,
    codes=16,
    text=TextTower(width=8, heads=2, depth=1, vocabulary=600, context=12),
).for_prediction()
FACTS = {"image_size": [32, 32], "channels": 3}


@functools.cache
def weights():
    rng = np.random.default_rng(0)
    return {n: Lazy.of(rng.normal(0, 0.3, s).astype("f4")) for n, s in MODEL.shapes().items()}


@functools.cache
def twin():
    return modules.filled(lambda: MODEL.torch(FACTS), weights()).eval()


@torch.no_grad()
def call(method, batch):
    found = getattr(twin(), method)({name: torch.tensor(each) for name, each in batch.items()}, {})
    return {name: each.numpy() for name, each in found.items()}


def predict(*arguments, **asked):
    *inputs, output = arguments
    predictor = SimpleNamespace(facts=FACTS, writes=True, call=call)
    replace(MODEL, prediction=Predicting(**asked)).predict(predictor, inputs, Path(output))
    return dict(np.load(output)) if output.endswith(".npz") else None


def noise(height, width, name=None, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    if name:
        Image.fromarray(pixels).save(name)
    return pixels


def read(path):
    return np.asarray(Image.open(path))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_twins_agree_on_a_rectangle_that_tokens_do_not_fill():
    import jax

    from twinstep_jax import modules as in_jax

    def both(module, batch):
        found = module.embed_image(batch, {})
        return found | module.decode(found, {})

    # Halving these sides meets both odd and even lengths.
    batch = {"image": noise(17, 70)[None]}
    flax = in_jax.filled(lambda rngs: MODEL.flax(FACTS, rngs), weights())
    found, expected = jax.jit(both)(flax, batch), call("embed_image", batch)
    assert expected["indices"].shape == (1, 2, 2, 5)
    for name, each in (expected | call("decode", expected)).items():
        np.testing.assert_allclose(found[name], each, atol=1e-4)


@pytest.mark.parametrize(("height", "width"), [(160, 125), (125, 160)])
@torch.no_grad()
def test_a_rectangle_is_reconstructed_like_that_part_of_a_square(height, width):
    # Without attention, a pixel depends only on those within 100 of it. Squares are compared with
    # the original, so this ties every other shape to it.
    silenced = {n: Lazy.of(0 * t.read()) for n, t in weights().items() if ".attn.proj." in n}
    local = modules.filled(lambda: MODEL.torch(FACTS), weights() | silenced).eval()

    def reconstructed(pixels):
        codes = local.encode({"image": torch.tensor(pixels[None])}, {})
        return local.decode(codes, {})["image"][0].numpy()

    square = noise(160, 160)
    far_from_the_cut = np.s_[:, :32] if width < height else np.s_[:32]
    found, expected = (reconstructed(each) for each in (square[:height, :width], square))
    assert np.abs(expected[:32, :32] - expected[16:48, 16:48]).max() > 0.01
    np.testing.assert_allclose(found[far_from_the_cut], expected[far_from_the_cut], atol=1e-4)


def test_decoding_spares_the_pictures_that_the_codes_came_from():
    Path("in").mkdir()
    pixels = noise(32, 32, "in/a.png")
    codes = predict("in", "codes.npz")["codes"]
    for output in ("in", "in/a.png"):
        with pytest.raises(UsageError, match=r"overwrite the input .*a\.png"):
            predict("codes.npz", output)
    np.testing.assert_array_equal(read("in/a.png"), pixels)
    np.savez("bare.npz", codes=codes)
    for _ in range(2):  # Earlier reconstructions may be replaced.
        predict("codes.npz", "bare.npz", ".")
    np.testing.assert_array_equal(read("a.png"), read("bare-0.png"))


def test_each_row_belongs_to_its_picture_across_batches():
    Path("in").mkdir()
    images = np.stack([noise(32, 32, f"in/{n:02}.png", n) for n in range(70)])
    found, expected = predict("in", "out.npz"), call("embed_image", {"image": images})
    assert found["paths"].tolist() == [f"in/{n:02}.png" for n in range(70)]
    np.testing.assert_array_equal(found["codes"], expected["indices"])
    np.testing.assert_allclose(found["image_embeddings"], expected["image_features"], atol=1e-5)
    np.savez_compressed("columns.npz", codes=np.asfortranarray(found["codes"]))
    predict("out.npz", "columns.npz", "again")
    np.testing.assert_array_equal(read("again/69.png"), read("again/columns-69.png"))


def test_pictures_keep_their_own_sizes_through_stored_codes():
    sizes = {"a.png": (17, 70), "b.png": (17, 70), "c.png": (1, 1), "d.png": (48, 16)}
    for seed, (name, size) in enumerate(sizes.items()):
        noise(*size, name, seed)
    found = predict(*sizes, "codes.npz", size="own")
    assert [found[f"codes_{n}"].shape[1:] for n in range(4)] == [(2, 5), (2, 5), (1, 1), (3, 1)]
    predict("codes.npz", "decoded")
    predict(*sizes, "direct", size="own")
    for name, size in sizes.items():
        assert read(f"decoded/{name}").shape[:2] == size
        assert np.abs(read(f"decoded/{name}").astype(int) - read(f"direct/{name}")).max() <= 1


def test_the_originals_flat_codes_are_square_unless_given_a_shape():
    noise(16, 64, "a.png")
    codes = predict("a.png", "a.npz", size=(16, 64))["codes"]
    np.savez("flat.npz", codes=codes.reshape(1, 2, 4))
    predict("a.npz", "expected.png")
    predict("flat.npz", "found.png", size=(16, 64))
    np.testing.assert_array_equal(read("found.png"), read("expected.png"))
    predict("flat.npz", "square.png")
    assert read("square.png").shape == (32, 32, 3)
    with pytest.raises(UsageError, match="do not fill a grid of 3×3"):
        predict("flat.npz", "wrong.png", size=48)
    with pytest.raises(UsageError, match="does not fit the grids"):
        predict("a.npz", "wrong.png", size=32)


def test_the_originals_script_is_followed_to_the_pixel():
    picture = Image.fromarray(noise(50, 77, "a.png"))
    predict("a.png", "both.png", preprocessing="original", beside=True)
    # The short side becomes 36 and the long one 55, whose margin of 11.5 is rounded to even.
    expected = np.asarray(picture.resize((55, 36), Image.Resampling.BILINEAR))[2:34, 12:44]
    np.testing.assert_array_equal(read("both.png")[:, :32], expected)
    Image.fromarray(expected).save("cropped.png")
    predict("cropped.png", "alone.png")
    np.testing.assert_array_equal(read("both.png")[:, 32:], read("alone.png"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_are_embedded_as_people_save_them(encoding, capsys):
    texts = ["café", "a cat", "many words " * 9 + "end"]
    Path("texts.txt").write_bytes(" \r\n\r\n".join(texts).encode(encoding))
    found = predict("texts.txt", "out.npz")
    assert found["texts"].tolist() == texts
    expected = call("embed_text", {"text": bpe.encode(texts, 12, 600)})["text_features"]
    np.testing.assert_array_equal(found["text_embeddings"], expected)
    assert "1 text(s) were cut" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "asked", "message"),
    [
        (("a.png", "broken.png", "out.npz"), {"size": "own"}, "broken.png is not a picture"),
        (("a.png", "thin.png", "broken.png", "out"), {"size": "own"}, "broken.png is not"),
        (("wide.png", "out.npz"), {"size": "own"}, "limit is 16,384"),
        (("a.png", "out.npz"), {"size": 2049}, "limit is 16,384"),
        (("a.png", "out.npz"), {"beside": True}, "needs pictures as input, and as output"),
        (("long.txt", "out.npz"), {}, "long.txt, line 2, has over 4,096"),
        (("long.txt", "out"), {}, "Give -o a .npz"),
        (("absent.txt", "out.npz"), {}, "absent.txt does not exist"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, asked, message):
    noise(8, 8, "a.png"), noise(8, 9, "thin.png")
    Image.new("L", (16 * 2**14 + 1, 1)).save("wide.png")
    Path("broken.png").write_text("no picture")
    Path("long.txt").write_text("short\n" + "long" * 2000)
    Path("out.npz").write_text("earlier")
    before = set(Path().iterdir())
    with pytest.raises(UsageError, match=message):
        predict(*arguments, **asked)
    assert set(Path().iterdir()) == before and Path("out.npz").read_text() == "earlier"
