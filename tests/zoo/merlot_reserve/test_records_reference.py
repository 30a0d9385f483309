"""The original writers' TFRecords, read feature by feature and as pretraining examples."""

import hashlib
import io

import numpy as np
import pytest
from PIL import Image

from references import Reference
from twinstep import Draws
from twinstep_zoo.merlot_reserve import MerlotReserve
from twinstep_zoo.merlot_reserve.data.merlot_records import MerlotRecords
from twinstep_zoo.merlot_reserve.data.recorded import Recording
from twinstep_zoo.merlot_reserve.data.tfrecords import RecordFiles, find_files
from twinstep_zoo.merlot_reserve.settings import CLIPS
from twinstep_zoo.merlot_reserve.tokens import END, LTOVPOOL, MASK, MASKAUDIO, PAD, START

pytestmark = pytest.mark.reference
REFERENCE = Reference("merlot_records")
LISTED, SETTINGS = REFERENCE.json["records"], REFERENCE.json["expected"]["settings"]
PRETRAINING = LISTED["pretrain.tfrecord"]
GREY_LEVELS = 3
"""The mean absolute error that the case allows between JPEG decoders."""


def listed(record, feature):
    """A pretraining feature's values in each segment."""
    names = sorted(name for name in record if name.partition("/")[2] == feature)
    return [next(iter(record[name].values())) for name in names]


@pytest.mark.parametrize("file", LISTED)
def test_records_have_every_listed_feature_and_no_other(file, tmp_path):
    records = RecordFiles.open(find_files("root", str(REFERENCE.folder / file)), str(tmp_path))
    assert len(records) == len(LISTED[file])
    for row, expected in enumerate(LISTED[file]):
        record = records[row]
        assert set(record) == set(expected)
        for name, entry in expected.items():
            ((kind, value),) = entry.items()
            if kind == "int64":
                assert record.integers(name).tolist() == value, name
            elif kind == "float":
                np.testing.assert_array_equal(record.floats(name), np.float32(value), name)
            elif kind == "text":
                assert record.text(name) == value, name
            else:
                assert hashlib.sha256(record.binary(name)).hexdigest() == value["sha256"], name
                pixels = np.asarray(record.picture(name, "RGB" if value["shape"][2:] else "L"))
                assert list(pixels.shape) == value["shape"], name
                assert abs(pixels.mean() - value["mean"]) <= GREY_LEVELS, name


@pytest.fixture(params=[False, True], ids=["indexed", "streamed"])
def data(request, tmp_path):
    root = str(REFERENCE.folder / "pretrain.tfrecord")
    return MerlotRecords(root=root, stream=request.param, cache=str(tmp_path)).open()


def test_records_decode_to_the_original_loaders_spectrograms(data):
    rows, expected = np.arange(len(PRETRAINING)), REFERENCE.tensors("expected")
    batch = data.train.read(rows, Draws(0, "eval", 0, rows))
    for row, record in enumerate(PRETRAINING):
        (magic,), theirs = (
            listed(record, "spectrogram/magic_number")[0],
            expected[f"pretrain/{row}/c00/spectrogram"],
        )
        assert batch["spectrogram"][row, 0].shape == theirs.shape
        error = np.abs(batch["spectrogram"][row, 0] * magic - theirs).mean()
        # The levels are mostly dark, so the case's bound alone would pass a reversed spectrogram.
        assert error <= min(GREY_LEVELS, theirs.mean() / 10)
        assert batch["speed"][row].tolist() == [v for (v,) in listed(record, "playback_speed")]


@pytest.mark.parametrize("row", range(len(PRETRAINING)))
def test_records_become_examples_of_their_frames_sound_words_and_prose(data, row):
    record, stored = PRETRAINING[row], data.train.at([row])[0]
    said = listed(record, "tok_ids")
    fields = [listed(record, name)[0] for name in ("title", "description", "tags")]
    words = sum(map(len, said)) + 2 * CLIPS * len(said)
    model = MerlotReserve(
        output_grid=tuple(SETTINGS["output_grid"]),
        vit_patch_size=SETTINGS["vit_patch_size"],
        num_segments=len(said),
        num_segment_groups=1,
        lang_seq_len=words,
        seq_len=words + sum(map(len, fields)) + len(said) * (20 + np.prod(SETTINGS["output_grid"])),
        text_span_length=words,
    )
    source, rows = model.prepare_data(data).train, np.array([row])
    example = {n: each[0] for n, each in source.read(rows, Draws(0, "eval", 0, rows)).items()}

    assert example["video_src_index"].tolist() == [n for (n,) in listed(record, "video_src_idx")]
    speeds = np.repeat(listed(record, "playback_speed"), CLIPS)
    assert (example["audio_clips"][..., -1] == speeds[:, None]).all()
    spectrogram, length = Recording(stored).moment(0).spectrogram, model.audio_seq_length
    for clip in example["audio_clips"][:CLIPS, :, :-1]:
        assert any(np.array_equal(clip, spectrogram[n:][:length]) for n in range(len(spectrogram)))

    height, width = np.multiply(model.output_grid, model.vit_patch_size)
    for number, patches in enumerate(example["images"]):
        frame = Image.open(io.BytesIO(stored[f"c{number:02}/image/encoded"][0]))
        filled = min(height / frame.height, width / frame.width) ** 2 * np.prod(frame.size)
        mean = patches.mean() * height * width / filled  # The rest is black.
        assert mean == pytest.approx(listed(record, "image/encoded")[number]["mean"], rel=0.05)

    spans = [span[span != PAD].tolist() for span in example["text_spans"]]
    restored = []
    for token, at in zip(example["text2audio"][0], example["text2audio/text_ptr"][0], strict=True):
        restored += {MASK: spans[at], MASKAUDIO: [], PAD: []}.get(token, [token])
    assert restored == [token for each in said for token in each]

    matching = example["audio_text_matching"][0].tolist()
    prefix = [token for field in fields for token in (START, *field)]
    assert matching[: matching.index(LTOVPOOL)] == [*prefix, END]

    prose = example["random_text"][0].tolist()
    assert prose.count(MASK) == model.text_span_budget
    whole = f" {' '.join(map(str, listed(record, 'random_text')[0]))} "
    for stretch in " ".join(str(each) for each in prose if each != PAD).split(f" {MASK} "):
        assert f" {stretch.removeprefix(f'{MASK} ').removesuffix(f' {MASK}')} " in f"{whole}{MASK} "


def test_records_give_each_token_the_middle_of_its_times(data):
    for row, record in enumerate(PRETRAINING):
        recording = Recording(data.train.at([row])[0])
        starts, ends = listed(record, "tok_start_times"), listed(record, "tok_end_times")
        assert len(recording) == len(starts)
        for number, times in enumerate(zip(starts, ends, strict=True)):
            middles = [token.middle for token in recording.moment(number).tokens]
            np.testing.assert_allclose(middles, np.mean(times, 0), atol=1e-6)
