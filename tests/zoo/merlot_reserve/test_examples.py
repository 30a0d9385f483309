import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from films import write_subtitled
from references import Bench
from twinstep import Draws, UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.model.plain import as_definition
from twinstep_zoo.merlot_reserve import MerlotReserve, Videos, tokens
from twinstep_zoo.merlot_reserve.examples import streams, views
from twinstep_zoo.merlot_reserve.examples.routing import INVALID_BELOW
from twinstep_zoo.merlot_reserve.examples.streams import Piece, Row, Token
from twinstep_zoo.merlot_reserve.retrieval import accuracy
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN, END, LTOVPOOL, MASK, MASKAUDIO, PAD, START

SETTINGS = {
    **{f"{name}_num_layers": 1 for name in ("vit", "audio", "span", "joint")},
    "hidden_size": 32,
    "size_per_head": 32,
    "vocab_size": 300,
    "kernel_scale": 0.2,
    "output_grid": (2, 4),
    "vit_patch_size": 2,
    "audio_seq_length": 12,
    "audio_token_length": 2,
    "num_segments": 4,
    "lang_seq_len": 14,
    "seq_len": 40,
    "text_span_budget": 3,
    "num_text_spans_to_include": 7,
}
MODEL = MerlotReserve(**SETTINGS)


def draws(rows, step=0, stream="train"):
    return Draws(0, stream, step, 100 * step + np.array(rows))


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Videos of 6, 5 and 5 segments."""
    folder = tmp_path_factory.mktemp("examples")
    for name, seconds in {"a": 8, "b": 7, "c": 7}.items():
        write_subtitled(folder / f"videos/{name}.mkv", seconds, fps=1)
        (folder / f"videos/{name}.json").write_text(json.dumps({"title": "w1"}))
    (folder / "prose.txt").write_text("The cat, they say, sat on a mat.\r\n" * 300, "utf-16")
    settings = {"segment_seconds": 1.0, "max_speed": 1, "val_fraction": 0.0}
    where = {"root": "videos", "prose": "prose.txt", "cache": "cache"}
    return Videos(**{key: str(folder / each) for key, each in where.items()}, **settings).open()


@pytest.fixture(scope="module")
def records(opened):
    return MODEL.prepare_data(opened).train


def prepared(records, rows, model=MODEL, step=0):
    return model.prepare(
        records.read(np.array(rows), draws(rows, step)), draws(rows, step), "train"
    )


def test_every_segment_is_in_one_record_and_leftovers_are_packed(records):
    members = [records.members(number)[0].tolist() for number in range(len(records))]
    assert members == [[0, 1, 2, 3], [6, 7, 8, 9], [11, 12, 13, 14], [4, 5, 10, 15]]
    batch = records.read(np.array([0, 3]), draws([0, 1]))
    assert batch["video_src_index"].tolist() == [[0, 0, 0, 0], [0, 0, 1, 2]]


def test_packed_videos_do_not_attend_to_each_other(records):
    labels = prepared(records, [3], replace(MODEL, split_prob=0.0))["label"][0]
    kinds = [len(set(each[each >= 0].tolist())) for each in labels]
    assert kinds == [1, 2, 1, 2, 1, 1]


def test_draws_change_with_the_step_and_not_with_the_other_rows(records):
    whole, alone = prepared(records, [0, 1, 2, 3]), prepared(records, [2])
    assert all(np.array_equal(whole[name][2], alone[name][0]) for name in whole)
    later = prepared(records, [2], step=1)
    assert not any(
        np.array_equal(later[n], alone[n]) for n in ("tokens", "span_score", "clip_order")
    )


def test_the_outline_has_the_shapes_of_a_real_batch(opened, records):
    outline, real = MODEL.outline(opened.facts, draws([0]))[1], prepared(records, [0])
    assert {n: (a.shape, a.dtype) for n, a in outline.items()} == {
        n: (a.shape, a.dtype) for n, a in real.items()
    }


@pytest.mark.parametrize("step", range(8))
def test_hidden_spans_are_what_their_streams_lack(records, step):
    roomy = replace(records, settings=replace(MODEL, lang_seq_len=20))
    batch = {name: each[0] for name, each in roomy.read(np.array([0]), draws([0], step)).items()}
    spans = [span[span != PAD].tolist() for span in batch["text_spans"]]
    restored = []
    for token, span in zip(
        batch["text2audio"].flat, batch["text2audio/text_ptr"].flat, strict=True
    ):
        restored += {MASK: spans[span], MASKAUDIO: [], PAD: []}.get(token, [token])
    assert restored == records.tokenizer.encode("w0 w1 w2 w3")
    first, second = (
        {*batch[f"{n}/audio_ptr"][batch[n] == MASK]} for n in ("text2audio", "audio2text")
    )
    assert len(first) == len(second) == 3 and not first & second
    assert not second & {*batch["audio2text/audio_ptr"][batch["audio2text"] == AUDIOSPAN]}
    matching = batch["audio_text_matching"][0].tolist()
    assert matching[0] == START and matching[matching.index(LTOVPOOL) - 1] == END
    assert matching.count(LTOVPOOL) == 4 and matching.count(AUDIOSPAN) in (0, 24)
    pointers = batch["random_text/text_ptr"][batch["random_text"] == MASK].tolist()
    assert PAD not in batch["random_text"] and pointers == [6, 7, 8][: len(pointers)]
    assert any(spans[6:])
    assert all(records.tokenizer.is_wordlike(token) for span in spans[6:] for token in span)


def test_a_hidden_row_takes_a_neighbours_token_if_it_is_empty_or_the_token_is_near():
    def hidden_span(*middles, videos=(0, 0, 0)):
        said = [[Token(10 + int(10 * t), t) for t in row] for row in middles]
        rows = [Row(said[n], n, n + 1, videos[n]) for n in range(3)]
        model = replace(MODEL, num_segments=1, num_segment_groups=1, mask_rate=0.34)
        return streams.text2audio(model, rows, [1], np.random.default_rng(0)).spans[0]

    assert hidden_span([0.1, 0.5], [], [2.5]) == [15]
    assert hidden_span([0.1, 0.5], [1.5], [2.1, 2.5]) == [25, 31]
    assert hidden_span([0.1, 0.5], [1.5], [2.1, 2.5], videos=(0, 0, 1)) == [25]


ROWS = st.sampled_from([[MASK, MASKAUDIO], [AUDIOSPAN] * 3, [], [10], [10, 11, 12, 13]])


@given(st.lists(ROWS, max_size=12), st.integers(0, 20))
def test_shortening_keeps_every_mask_and_drops_clips_whole(rows, spare):
    pieces = [Piece(ids, n, n if MASK in ids else -1) for n, ids in enumerate(rows)]
    length = 2 * rows.count([MASK, MASKAUDIO]) + spare
    kept = streams.shortened(pieces, length, np.random.default_rng(0))
    assert sum(len(each.ids) for each in kept) <= length
    assert [each for each in kept if each.span >= 0] == [each for each in pieces if each.span >= 0]
    assert all(len(each.ids) == 3 for each in kept if each.is_sound)
    if sum(map(len, rows)) <= length:
        assert kept == [each for each in pieces if each.ids]


def test_text_is_lost_evenly_from_both_ends():
    pieces = [Piece([10, 11, 12]), Piece([MASK], span=0), Piece([13, 14, 15])]
    assert [each.ids for each in streams.shortened(pieces, 3, None)] == [[12], [MASK], [13]]


def test_frames_are_fitted_padded_and_turned():
    def shown(size, **options):
        patches = views.patches(Image.new("RGB", size, "white"), (12, 20), 1, **options)
        return int((patches > 0).any((1, 2)).sum()), int((patches > 0).any((0, 2)).sum())

    assert shown((100, 100)) == (12, 12)
    assert shown((60, 120)) == (12, 6)
    assert shown((60, 120), rotate=True) == (9, 20)
    assert shown((100, 100), rng=np.random.default_rng(0)) == (12, 13)
    assert shown((200, 120), rng=np.random.default_rng(0), fill=True) == (12, 20)
    assert views.clip_starts(188, 60).tolist() == [2, 64, 126]


def test_the_second_stage_alternates_its_grids(opened):
    records = replace(MODEL, odd_step_grid=(4, 4)).prepare_data(opened).train
    grids = [records.read([0], draws([0], step))["images"].shape[2:4] for step in range(3)]
    assert grids == [(2, 4), (4, 4), (2, 4)]


def test_the_tokenizer_folds_case_and_accents_and_never_reads_a_marker(records, opened, tmp_path):
    tokenizer = records.tokenizer
    assert tokenizer.encode("Thé CAT") == tokenizer.encode(" the") + tokenizer.encode_word("cat")
    assert min(tokenizer.encode("<|MASK|> 猫")) >= 10
    assert tokens.train(opened.train.texts(), 300) == tokenizer
    (path := tmp_path / "tokenizer.json").write_text(tokenizer.json, "utf-8-sig")
    assert tokens.load(str(path), 300) == tokenizer
    with pytest.raises(UsageError, match=r"more than model\.vocab_size=270"):
        tokens.load(str(path), 270)
    path.write_text("{}")
    with pytest.raises(UsageError, match="is not a tokenizer"):
        tokens.load(str(path), 300)


def bench_of(backend, **changes):
    model, rng = replace(MODEL, **changes), np.random.default_rng(0)
    shapes = {name: tuple(each.shape) for name, each in model.torch({}).named_parameters()}
    weights = {n: np.float32(model.initial(n, shape, rng)) for n, shape in shapes.items()}
    settings = {"_target_": "twinstep_zoo.merlot_reserve.MerlotReserve", **SETTINGS, **changes}
    return Bench(backend, {}, weights, model=to_dict(settings))


def test_duplicate_invalid_and_padding_spans_are_no_negatives(records, backend):
    bench, batch = bench_of(backend, num_text_spans_to_include=9), prepared(records, [0, 1, 2, 3])
    batch["weight"] = np.array([1, 1, 1, 0], np.float32)
    vectors = bench_of("lightning").predict("retrieve", batch)
    valid = (batch["span_score"] > INVALID_BELOW)[:3]
    x, y = (vectors[f"stuff_to_span/{side}"][:3][valid] for side in "xy")
    ids = batch["span_id"][:3][valid]
    assert not valid.all() and len(set(ids)) < len(ids)
    logits = np.where(
        (ids[:, None] != ids) | np.eye(len(ids), dtype=bool), math.e * x @ y.T, -np.inf
    )
    losses = (
        np.logaddexp.reduce(logits, 0) + np.logaddexp.reduce(logits, 1)
    ) / 2 - logits.diagonal()
    found = bench.evaluate(batch)
    assert found["stuff_to_span"] == pytest.approx(losses.mean(), abs=1e-5)
    other_padding = {name: each[[0, 1, 2, 0]] for name, each in batch.items()}
    assert bench.evaluate(other_padding | {"weight": batch["weight"]}) == pytest.approx(found)


@pytest.mark.parametrize("no_vision", [False, True])
def test_without_vision_the_frames_do_not_reach_the_joint_encoder(records, no_vision):
    bench, batch = bench_of("lightning", no_vision=no_vision), prepared(records, [0, 1])
    seen, other = (bench.evaluate(batch | {"images": batch["images"] // n}) for n in (1, 4))
    assert (seen["stuff_to_span"] == other["stuff_to_span"]) == no_vision


def test_retrieval_accuracy_is_the_mean_over_all_draws_of_candidates():
    rng = np.random.default_rng(0)
    queries, pool, right = rng.normal(size=(9, 2)), rng.normal(size=(7, 2)), rng.integers(7, size=9)
    wins = [
        (pool[list(wrong)] @ query < pool[own] @ query).all()
        for query, own in zip(queries, right, strict=True)
        for wrong in itertools.combinations({*range(7)} - {own}, 2)
    ]
    assert accuracy(queries, pool, right, 3) == pytest.approx(np.mean(wins))
    assert accuracy(queries * 0, pool, right, 3) == 0


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("base", 316_412_163),
        ("large", 853_117_955),
        ("base_stage2", 316_412_163),
        ("large_stage2", 853_117_955),
    ],
)
def test_published_presets_have_the_published_sizes(name, count):
    import torch

    overrides = f"+experiment=merlot_reserve_{name}", "dataset.root=absent", "init_from=absent"
    with torch.device("meta"):
        twin = as_definition(Composer().config(overrides).model).torch({})
    assert sum(each.numel() for each in twin.parameters()) == count
