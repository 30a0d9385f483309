"""The original's finetuning records, and the files that it made them from."""

import csv
import dataclasses
import re
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from question_sets import write_lines, write_tone
from references import Reference
from twinstep import Draws, UsageError
from twinstep_zoo.merlot_reserve import Tvqa, TvqaDataset, Vcr, VcrDataset
from twinstep_zoo.merlot_reserve.data.record import checksum
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Vocabulary
from twinstep_zoo.merlot_reserve.tokens import START

pytestmark = pytest.mark.reference
GREY_LEVELS = 3


@pytest.fixture(scope="module")
def case():
    return Reference("merlot_records")


def examples(case, task, folder):
    """Goes the way of `twinstep eval`."""
    shutil.copy(case.folder / f"{task}.tfrecord", folder / "val000of001.tfrecord")
    settings = case.json["expected"]["settings"]
    kind, dataset = {"vcr": (Vcr, VcrDataset), "tvqa": (Tvqa, TvqaDataset)}[task]
    model = kind(
        output_grid=tuple(settings["output_grid"]),
        vit_patch_size=settings["vit_patch_size"],
        lang_seq_len=settings[f"{task}_length"],
    )
    data = dataset(root=str(folder)).open()
    return model.prepare_data(dataclasses.replace(data, only_held_out=True)).val


def read(source):
    rows = np.arange(len(source))
    return source.read(rows, Draws(0, "val", 0, rows))


def test_vcr_records_decode_as_in_the_original(case, tmp_path):
    source, expected = examples(case, "vcr", tmp_path), case.tensors("expected")
    assert len(source) == len(case.json["records"]["vcr.tfrecord"])
    assert source.vocabulary.separators == case.json["separators"]
    batch = read(source)
    for n in range(len(source)):
        answers, image = expected[f"vcr/{n}/answers"], expected[f"vcr/{n}/image"]
        np.testing.assert_array_equal(batch["tokens"][n].reshape(answers.shape), answers)
        np.testing.assert_array_equal(batch["answer"][n], expected[f"vcr/{n}/labels"])
        found = batch["images"][n].reshape(image.shape)
        assert np.abs(found - 255 * image.astype(float)).mean() < GREY_LEVELS


def test_tvqa_records_decode_as_in_the_original(case, tmp_path):
    source, expected = examples(case, "tvqa", tmp_path), case.tensors("expected")
    batch, records = read(source), case.json["records"]["tvqa.tfrecord"]
    assert len(source) == len(records)
    for n, record in enumerate(records):
        both = np.concatenate([expected[f"tvqa/{n}/{each}_seqs"] for each in ("textonly", "audio")])
        np.testing.assert_array_equal(batch["tokens"][n], both[..., 0])
        np.testing.assert_array_equal(source.example(n, None)["segment"], both[..., 1])
        assert batch["answer"][n].tolist() == 2 * record["qa_label"]["int64"]
        magic, clips = record["magic_number"]["float"][0], batch["audio_clips"][n]
        first, means = (
            expected[f"tvqa/{n}/{each}"] for each in ("first_audio_clips", "audio_mean")
        )
        assert magic * np.abs(clips[: len(first)] - first).mean() < GREY_LEVELS
        assert magic * np.abs(clips[..., :-1].mean((1, 2)) - means.ravel()).max() < GREY_LEVELS
        assert (clips[..., -1] == 1).all()
        levels = batch["images"][n].mean((1, 2, 3))
        assert np.abs(levels - 255 * expected[f"tvqa/{n}/image_mean"]).max() < GREY_LEVELS


class Words(Vocabulary):
    """Stands in for the original's tokenizer, which has one token for each word of the case."""

    def encode(self, text):
        return re.findall(r"\w+|\S", text.lower())


def assert_same_words(pairs):
    """Each word has one id throughout, and each id one word."""
    both = {each for words, ids in pairs for each in zip(words, ids, strict=True)}
    assert len(both) == len(dict(both)) == len({token for _, token in both})


def test_vcr_files_give_the_texts_of_the_original_s_records(case, tmp_path):
    rows, folder = case.json["sources"]["vcr"], tmp_path / "vcr1images"
    write_lines(tmp_path / "val.jsonl", rows)
    for row in rows:
        boxes = [[0, 0, 4, 4]] * len(row["objects"])
        metadata = {"names": row["objects"], "boxes": boxes, "width": 8}
        write_lines(folder / row["metadata_fn"], [metadata])
        Image.new("RGB", (8, 8)).save(folder / row["img_fn"])
    split, pairs = VcrDataset(root=str(tmp_path)).open().val, []
    for n, record in enumerate(case.json["records"]["vcr.tfrecord"]):
        asked = split.question(n, Words(0))
        found = {"qa_query": asked.query, "qar_query": asked.rationale_queries[asked.labels[0]]}
        found |= {f"qa_choice_{j}": each for j, each in enumerate(asked.answers)}
        found |= {f"qar_choice_{j}": each for j, each in enumerate(asked.rationales)}
        pairs += [(words, record[name]["int64"]) for name, words in found.items()]
        assert asked.may_mirror == (record["image"] != record["image_fliplr"])
    assert_same_words(pairs)


def test_tvqa_files_give_the_segments_of_the_original_s_records(case, tmp_path):
    rows, stamp = case.json["sources"]["tvqa"], "00:{:02.0f}:{:06.3f}".format
    write_lines(tmp_path / "tvqa_val.jsonl", rows)
    for row in rows:
        (frames := tmp_path / row["vid_name"]).mkdir()
        for number in range(1, row["frames"] + 1):
            Image.new("RGB", (8, 8)).save(frames / f"{number:05d}.jpg")
        write_tone(frames.with_suffix(".mp3"), 440, row["frames"] / 3)
        cues = (
            f"{n}\n{stamp(*divmod(start, 60))} --> {stamp(*divmod(end, 60))}\n{text}\n\n"
            for n, (start, end, text) in enumerate(row["subtitles"], 1)
        )
        frames.with_suffix(".srt").write_text("".join(cues))
    split, pairs = TvqaDataset(root=str(tmp_path)).open().val, []
    for n, record in enumerate(case.json["records"]["tvqa.tfrecord"]):
        asked = split.question(n, Words(0))
        assert asked.id == record["id"]["text"].partition("~")[0]
        assert [len(asked.frames)] == record["num_frames"]["int64"]
        query = record["qa_query"]["int64"]
        pairs.append((asked.query[asked.query.index(START) :], query[query.index(START) :]))
        found = {f"qa_choice_{j}": each for j, each in enumerate(asked.answers)}
        found |= {f"c{k:02d}/sub": each for k, each in enumerate(asked.subtitles)}
        pairs += [(words, record[name]["int64"]) for name, words in found.items()]
    assert_same_words(pairs)


def test_damaged_records_are_named_or_else_counted(case, tmp_path):
    source = examples(case, "tvqa", tmp_path)
    last, content = len(source), bytearray((path := tmp_path / "val000of001.tfrecord").read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(UsageError, match=rf"001.tfrecord, record {last} at byte \d+, is damaged"):
        read(source)
    source.split.reading = dataclasses.replace(source.split.reading, skip_damaged=True)
    batch = read(source)
    assert batch["weight"].tolist() == [1] * (last - 1) + [0] and batch["damaged"].sum() == 1


def test_records_of_the_other_task_or_of_tests_give_no_metric(case, tmp_path):
    shutil.copy(case.folder / "tvqa.tfrecord", tmp_path / "train000of001.tfrecord")
    with pytest.raises(UsageError, match="record 1 at byte 0, lacks the feature qar_label"):
        Vcr().prepare_data(VcrDataset(root=str(tmp_path)).open())
    shutil.copy(case.folder / "tvqa.tfrecord", tmp_path / "test001of002.tfrecord")
    with pytest.raises(UsageError, match="have no labels"):
        TvqaDataset(root=str(tmp_path)).open().further["test"]()
    with pytest.raises(UsageError, match=r"missing: test000of002\.tfrecord"):
        len(TvqaDataset.asked_in(str(tmp_path), "test"))


def test_a_question_s_four_test_records_fill_one_row_or_none(case, tmp_path):
    first = examples(case, "vcr", tmp_path).split.records[0]

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def feature(name, kind, content):
        """Returns an Example with one short feature. Appended to another, it replaces that one."""
        return field(1, field(1, field(1, name) + field(2, field(kind, field(1, content)))))

    def submit(answers):
        with (tmp_path / "test000of001.tfrecord").open("wb") as file:
            for stated in answers:
                payload = first.content[:-4] + feature(b"qar_query", 3, bytes([100 + stated]))
                payload += feature(b"id", 1, b"test-7-qar-conditioned_on_a%d" % stated)
                for part in (struct.pack("<Q", len(payload)), payload):
                    file.write(part + struct.pack("<I", checksum(part)))
        Vcr(output_grid=(2, 2)).predict(predictor, [str(tmp_path)], tmp_path / "out.csv")

    def first_tokens(method, batch):
        return {"probabilities": batch["tokens"][..., 0].reshape(-1, 2, 4).astype(np.float32)}

    predictor = SimpleNamespace(facts={}, writes=True, call=first_tokens)
    with pytest.raises(UsageError, match="lack the record for one of their answers"):
        submit([0, 1, 3])
    assert not (tmp_path / "out.csv").exists()
    submit([2, 0, 3, 1])
    _, (name, *cells) = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert name == "test-7"
    assert list(map(float, cells[4:])) == np.repeat([100, 101, 102, 103], 4).tolist()
