"""VCR's and TVQA's own files: what the model is given, and what is refused."""

import colorsys
import dataclasses
import hashlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from question_sets import read_lines, write_lines, write_tone, write_tvqa, write_vcr
from twinstep import Draws, UsageError
from twinstep_zoo.merlot_reserve import (
    MultipleChoice,
    Tvqa,
    TvqaDataset,
    Vcr,
    VcrDataset,
    VideoQuestions,
    positions,
)
from twinstep_zoo.merlot_reserve.tasks import examples, pictures, tvqa_segments, vcr_tags
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN

SMALL = {"vocab_size": 400, "output_grid": (2, 4), "vit_patch_size": 8}
CLIP = "castle_s01e01_seg02_clip_00"
TRAIN = {"vcr": "train.jsonl", "tvqa": "tvqa_qa_release/tvqa_train.jsonl"}


@pytest.fixture
def vcr(tmp_path):
    return write_vcr(tmp_path / "vcr", 2)


@pytest.fixture
def tvqa(tmp_path):
    return write_tvqa(tmp_path / "tvqa", 2, seconds=4)


def prepared(root, **options):
    model, dataset = (Vcr, VcrDataset) if root.name == "vcr" else (Tvqa, TvqaDataset)
    data = dataset(root=str(root), cache=str(root.parent / "cache"), **options).open()
    return model(**SMALL).prepare_data(dataclasses.replace(data, val=None))


def asked(root, number=0):
    source = prepared(root).train
    return source.split.question(number, source.vocabulary)


def change(root, **values):
    first, *others = read_lines(path := root / TRAIN[root.name])
    write_lines(path, [first | values, *others])


def drawn(source, count, step=0):
    return source.read(
        np.zeros(count, int), Draws(0, "train", step, step * count + np.arange(count))
    )


def test_tags_become_names_and_contractions_are_joined():
    names = vcr_tags.names_of(["person", "cup", "person", "person"])
    assert names == ["Person 1", "the cup", "Person 2", "Person 3"]
    sentence = [[3, 0, 2], "did", "n't", "take", [1], ",", "as", "it", "'", "s", "5:30", "."]
    text = vcr_tags.as_text(sentence, names)
    assert text == "Person 3 and Person 1 didn't take the cup, as it's 5 30."


def test_mentioned_and_unique_objects_are_drawn_in_their_names_colours(vcr):
    Image.new("RGB", (1920, 1080)).save(vcr / "vcr1images/movieclips_Heat/1.jpg")
    picture, scale = asked(vcr).picture, 800 / 96
    assert picture.size == (800, 450)
    n = int(hashlib.sha256(b"Person 2").hexdigest(), 16)
    colour = colorsys.hls_to_rgb(n % 1024 / 1024, 0.4 + 0.6 * (n % 1025) / 1025, n % 1023 / 1023)
    row = np.asarray(picture)[int(25 * scale)] / 255
    np.testing.assert_allclose(row[250:252], [colour] * 2, atol=0.005)
    np.testing.assert_allclose(row[252], np.multiply(colour, 32 / 255), atol=0.005)
    assert row[int(70 * scale)].any() and not row[: int(29 * scale)].any()


def test_training_mirrors_the_picture_with_its_boxes_unless_the_text_has_sides(vcr):
    Image.fromarray(np.tile(np.arange(96, dtype=np.uint8), (54, 1))).save(
        vcr / "vcr1images/movieclips_Heat/1.jpg"
    )

    def mirrored(batch):
        columns = batch["images"][:, 0].mean((1, 3))
        return columns[:, 0] > columns[:, 2]

    batch = drawn(source := prepared(vcr).train, 24)
    assert 4 < mirrored(batch).sum() < 20
    np.testing.assert_equal(drawn(source, 24), batch)
    assert (drawn(source, 24, step=1)["images"] != batch["images"]).any()
    change(vcr, question=["Who", "is", "on", "the", "left", "?"])
    assert not mirrored(drawn(prepared(vcr).train, 24)).any()


@pytest.mark.parametrize(
    ("interval", "frames", "numbers", "located"),
    [
        ((18.2, 25.9), 136, [25, 39, 53, 67, 81, 95, 109], "38 to 61"),
        ((2.1, 6.4), 46, [1, 14, 28, 42], "25 to 48"),
        ((0.0, 1.0), 200, [3, 17, 31, 45, 59, 73, 87], "5 to 8"),
        (None, 31, [2, 16, 30], "14 to 85"),
    ],
)
def test_segments_grow_from_the_interval_within_the_clip(interval, frames, numbers, located):
    segments = tvqa_segments.around(interval, frames)
    assert (segments.frames(frames), segments.located) == (numbers, located)


def test_a_clip_gives_its_frames_words_and_sound_in_step(tvqa):
    write_tone(next(tvqa.rglob(f"{CLIP}.mp3")), 1026, 4.3, start=2.0)
    change(tvqa, ts="NaN-NaN")
    question, row = asked(tvqa), prepared(tvqa).train.split.row(0)
    assert row["subtitles"] == ["(Ann:)I brought tea."]
    assert [each.getpixel((0, 0))[0] for each in question.frames] == [7]
    # The segment starts a third of a second early, and 1,026 Hz is analysed as a kilohertz.
    assert question.spectrogram.shape == (180, 64)
    loud = question.spectrogram[:, 18] > 2
    assert abs(loud.argmax() - 180 * (2 + 1 / 3) / (14 / 3)) <= 2
    assert question.spectrogram[100:160].mean(0).argmax() in (17, 18, 19)


def test_sound_is_delayed_by_up_to_four_frames_and_unused_segments_are_zero(tvqa):
    question, batch = asked(tvqa), drawn(prepared(tvqa).train, 24)
    length, delays = len(question.spectrogram), set()
    for sound in batch["audio_clips"].reshape(24, -1, 65):
        shifted = (np.roll(sound[:length, :64], -n, 0)[:-4] for n in range(5))
        delays |= {[(each == question.spectrogram[:-4]).all() for each in shifted].index(True)}
        assert not sound[length:, :64].any() and (sound[:, 64] == 1).all()
    at = batch["sound_at"][0]
    assert (at[:5] == -1).all() and at[5][at[5] >= 0].tolist() == list(range(7 * 18))
    assert delays == set(range(5)) and not batch["images"][:, len(question.frames) :].any()


@pytest.mark.parametrize(("model", "first", "frames"), [(Vcr, 0, 1), (Tvqa, 1, 7)])
def test_frames_follow_the_tokens_at_the_original_s_coordinates(model, first, frames):
    s = model(**SMALL, lang_seq_len=4)
    batch = {name: each[None] for name, each in s.blank_example().items()}
    batch["tokens"][0, 0], batch["segment"][0, 0] = [9, 3, AUDIOSPAN, 0], [0, 0, 1, 0]
    found = examples.routed(s, batch, s.first_frame)
    coordinates = [[0, 0, segment / 16, n / 1024] for n, segment in enumerate([0, 0, 1, 0], 1)]
    coordinates += [[1 / 3, x / 3, (first + k) / 16, 0] for k in range(frames) for x in (-1, 1)]
    expected = positions.modulation(np.array(coordinates))
    np.testing.assert_allclose(found["modulation"][0, 0], expected, atol=1e-6)
    assert found["label"][0, 0].tolist() == [0, 0, 0, -1] + [0, 0] * frames
    assert found["mask_at"][0, 0] == 1


def test_pictures_shrink_to_the_original_s_stored_size():
    sizes = {(640, 360): (640, 360), (1920, 800): (799, 333), (600, 800): (450, 600)}
    assert {size: pictures.shrunk(Image.new("L", size)).size for size in sizes} == sizes


@pytest.mark.parametrize(
    ("task", "values", "message"),
    [
        ("vcr", {"answer_label": 4}, "line 1, needs `answer_label`, a whole number from 0 to 3"),
        ("vcr", {"rationale_label": None}, "line 1, needs `rationale_label`"),
        ("vcr", {"answer_choices": [["a"]]}, "line 1, needs `answer_choices`, 4 lists"),
        ("vcr", {"question": [[4]]}, r"line 1 tags object 4, but \S+1.json has 4 objects"),
        ("vcr", {"annot_id": "train-0"}, "line 2, has the id train-0, as line 1 does"),
        ("vcr", {"img_fn": "no.jpg"}, r"line 1 needs \S+no.jpg, which does not exist"),
        ("vcr", {"img_fn": "movieclips_Heat/0.json"}, r"line 1 needs \S+0.json, which"),
        ("vcr", {"metadata_fn": "movieclips_Heat/0.jpg"}, "0.jpg, which is not JSON with"),
        ("tvqa", {"ts": "soon"}, "line 1, needs `ts`"),
        ("tvqa", {"a4": None}, "line 1, needs `a4`"),
        ("tvqa", {"vid_name": "gone"}, r"line 1 needs, .*gone/00001.jpg.*gone.mp3.*gone.srt"),
    ],
)
def test_a_bad_line_is_named(request, task, values, message):
    change(root := request.getfixturevalue(task), **values)
    with pytest.raises(UsageError, match=f"(?s){TRAIN[task]}.*{message}"):
        prepared(root)


@pytest.mark.parametrize("name", [f"{CLIP}.mp3", f"{CLIP}.srt", f"{CLIP}/00009.jpg"])
def test_a_damaged_file_of_a_clip_is_named_or_skipped_until_it_is_mended(tvqa, name, capsys):
    whole = (path := next(tvqa.rglob(name))).read_bytes()
    path.write_text("<html>Not found</html>")
    with pytest.raises(UsageError, match=rf"line 1 needs \S+{name}, (?s:.*)skip_damaged"):
        prepared(tvqa)
    assert len(prepared(tvqa, skip_damaged=True).train) == 1
    assert "1 question(s)" in capsys.readouterr().err
    path.write_bytes(whole)
    assert len(prepared(tvqa).train) == len(prepared(tvqa, skip_damaged=True).train) == 2


def test_an_interval_after_the_last_frame_is_counted(tvqa, capsys):
    change(tvqa, ts="50.1-60")
    assert len(prepared(tvqa).train) == 2
    warned = " ".join(capsys.readouterr().err.split())
    assert "1 interval(s) after the clip's last frame" in warned and f"qid 0 in {CLIP}" in warned


def test_data_that_moves_or_is_saved_otherwise_is_the_same(tvqa, tmp_path):
    before = prepared(tvqa)
    expected, moved = drawn(before.train, 2), tmp_path / "elsewhere/tvqa"
    shutil.move(tvqa, moved)
    shutil.move(moved / "tvqa_frames/frames_hq", moved)
    for path in (moved / TRAIN["tvqa"], *moved.rglob("*.srt")):
        path.write_text(path.read_text() + "\n", "utf-16", newline="\r\n")
    assert prepared(moved).fingerprint == before.fingerprint
    shutil.rmtree(moved.parent / "cache/tvqa")
    np.testing.assert_equal(drawn(prepared(moved).train, 2), expected)


def test_a_test_split_gives_a_metric_only_if_it_has_labels(vcr):
    with pytest.raises(UsageError, match="have no labels"):
        prepared(vcr).further["test"]()
    shutil.copy(vcr / "val.jsonl", vcr / "test.jsonl")
    assert len(prepared(vcr).further["test"]()) == 2


def test_the_model_for_questions_hands_over_to_the_task_that_it_finds(vcr, tvqa):
    facts = VideoQuestions(root=str(vcr), segments=1, reads="frames").open().facts
    assert MultipleChoice(**SMALL).for_data(facts) == Vcr(**SMALL)
    assert MultipleChoice(lang_seq_len=99).for_data(facts).lang_seq_len == 99
    assert VideoQuestions(root=str(tvqa)).open().facts == {"task": "tvqa"}
    with pytest.raises(UsageError, match=r"dataset\.segments has no effect on TVQA"):
        VideoQuestions(root=str(tvqa), segments=3).check()
    with pytest.raises(UsageError, match="no folder with questions of TVQA"):
        VideoQuestions(root=str(vcr)).check()
    (vcr / "questions.jsonl").write_text(json.dumps({}))
    with pytest.raises(UsageError, match="line 1 needs `video`"):
        VideoQuestions(root=str(vcr), segments=1, reads="frames").open()
