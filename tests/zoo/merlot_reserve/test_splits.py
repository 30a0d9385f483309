"""Which videos are held out, and what is said of the files that are not used."""

import json
import shutil

import pytest

from films import write_subtitled
from twinstep import UsageError
from twinstep.data.released import format_1_rules
from twinstep.host.parts import Part, PartDone, as_part
from twinstep_zoo.merlot_reserve import VideoQuestions, Videos
from twinstep_zoo.merlot_reserve.data.prose import open_prose
from twinstep_zoo.merlot_reserve.data.splits import assign

SMALL = {"fps": 1, "rate": 8000, "seconds": 4}


def split(names, marks=None, **settings):
    found = assign(Videos(root="x", **settings), {n: (marks or {}).get(n, []) for n in names})
    return list(found.values())


@pytest.fixture
def videos(tmp_path):
    def call(kind=Videos, cache="cache", **settings):
        settings = {"segment_seconds": 1.0, "cache": str(tmp_path / cache)} | settings
        return kind(root=str(tmp_path / "set"), **settings).open()

    return call


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Train/a.mp4", "Dev/b.mp4", "Testing/c.mp4"], ["train", "val", "test"]),
        (["v_train/a.mp4", "v_valid/b.mp4", "old/c.mp4"], ["train", "val", None]),
        (["train-0.mp4", "test-0.mp4"], ["train", "test"]),
        (["a.mp4", "val/b.mp4"], ["train", "val"]),
    ],
)
def test_the_usual_names_of_splits_are_obeyed_and_printed(names, expected, capsys):
    assert split(names) == expected
    assert f"{expected[1]}: {names[1]}" in capsys.readouterr().out


def test_a_film_of_a_train_is_no_split():
    assert split(["train.mp4", "bus.mp4", "a test drive.mp4"], val_fraction=0) == ["train"] * 3


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [("{}.{}", {}), ("{}_{}.mp4", {"source_pattern": "(.*)_"}), ("{1}/{0}.mp4", {})],
)
def test_the_videos_of_one_source_are_held_out_together(pattern, settings):
    names = [pattern.format(n, kind) for n in range(20) for kind in ("mp4", "mkv")]
    marks = {name: [str(n // 2)] for n, name in enumerate(names) if "/" in name}
    found = split(names, marks, val_fraction=0.5, **settings)
    assert found[::2] == found[1::2] and found.count("val") == 20


def test_a_run_of_format_1_keeps_its_split_with_a_warning(capsys):
    with format_1_rules():
        assert split(["train/a.mp4", "test/b.mp4", "val/c.mp4"]) == ["train", "train", "val"]
    assert "trains on 1 video(s) that are named as held out: test/b" in capsys.readouterr().err


def test_copies_and_downloads_of_a_training_video_are_named(tmp_path, videos, capsys):
    root, download = tmp_path / "set", json.dumps({"extractor": "site", "id": "x"})
    write_subtitled(root / "train/a.mkv", **SMALL)
    shutil.copytree(root / "train", root / "val")
    write_subtitled(root / "test/b.mkv", **SMALL | {"seconds": 5})
    for name in ("train/a", "test/b"):
        (root / f"{name}.info.json").write_text(download)
    data = videos(max_speed=1)
    assert len(data.further["test"]()) == len(data.train) + 1
    assert "test/b.mkv (as train/a.mkv), val/a.mkv (as train/a.mkv)" in capsys.readouterr().err


def test_all_that_is_not_used_is_counted_also_from_the_cache(tmp_path, videos, capsys):
    root = write_subtitled(tmp_path / "set/a.mkv", **SMALL).parent
    more = "\n9\n00:09,000 --> 00:08,000\nodd\n\n10\n00:30,000 --> 00:31,000\n[Music] é là déjà\n"
    (root / "a.srt").write_bytes(((root / "a.srt").read_text() + more).encode("cp1252"))
    for name in ("a.fr.srt", "b.rmvb", "b.srt", "c.mp4", "c.srt"):
        (root / name).touch()
    for _ in ("prepared", "cached"):
        videos(include=("a*",))
        said = capsys.readouterr().err
        for expected in (
            "1 cue(s) that end before they start: a.srt line 18",
            "1 speaker name(s) and description(s) of sounds",
            "3 word(s) that are timed after their video's end",
            "1 further subtitle(s) or description(s) of a video: a.fr.srt",
            "1 file(s) that are not videos, subtitles or descriptions: b.rmvb",
            "1 subtitle file(s) with no video of the same name: b.srt",
            "1 video(s) that dataset.include leaves out: c.mp4",
            "1 file(s) are not UTF-8",
        ):
            assert expected in said


def test_the_encoding_can_be_named(tmp_path, videos):
    path = write_subtitled(tmp_path / "set/a.mkv", **SMALL).with_suffix(".srt")
    path.write_bytes(path.read_text().replace("w", "ł").encode("cp1250"))
    for encoding, letter in {"cp1250": "ł", "cp1252": "³"}.items():
        assert videos(encoding=encoding).train.store[0].words[0].text[0] == letter
    with pytest.raises(UsageError, match=r"need dataset\.encoding"):
        videos(encoding="utf-8")


@pytest.mark.parametrize("kind", [Videos, VideoQuestions])
def test_parts_give_what_one_go_does(kind, tmp_path, videos):
    asked = {"question": "q", "answers": ["x", "y"], "label": 0}
    paths = [write_subtitled(tmp_path / f"set/{name}.mkv", **SMALL) for name in "abc"]
    lines = [json.dumps(asked | {"video": path.name}) for path in paths]
    (tmp_path / "set/questions.jsonl").write_text("\n".join(lines))
    with pytest.raises(PartDone), as_part(Part(0, 2)):
        videos(kind)
    first, _ = tmp_path.glob("cache/videos/*.segments")
    first.unlink()
    joined, whole = videos(kind), videos(kind, "whole")
    assert joined.fingerprint == whole.fingerprint
    rows = range(len(whole.train.store.index.columns["places"].array))
    assert all(joined.train.store[n].packed() == whole.train.store[n].packed() for n in rows)


def test_prose_obeys_the_names_of_splits(tmp_path, capsys):
    (root := tmp_path / "prose").mkdir()
    for name in ("test", "train", "valid"):
        (root / f"wiki.{name}.txt").write_text(f"{name} " * 99)
    (root / "book.pdf").touch()
    both = open_prose(str(root), str(tmp_path))
    words = [{w for at in (0, 0.5, 0.99) for w in each.passage(at, 99).split()} for each in both]
    assert words == [{"train"}, {"valid"}]
    said = capsys.readouterr().err
    assert "not .txt: book.pdf" in said and "test prose: wiki.test.txt" in said


@pytest.mark.system
def test_videos_that_fill_no_example_are_an_error(twinstep, tmp_path):
    write_subtitled(tmp_path / "set/a.mkv", **SMALL)
    command = "prepare +experiment=merlot_reserve dataset=videos dataset.root=set"
    assert "There is no training example" in twinstep(*command.split(), expect=2)
