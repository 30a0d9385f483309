import json
import shutil
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from films import TONE_FROM, TONE_TO, brightness, write_film, write_subtitled, write_subtitles
from twinstep import UsageError
from twinstep_zoo.merlot_reserve import Slideshow, VideoQuestions, Videos
from twinstep_zoo.merlot_reserve.data import media
from twinstep_zoo.merlot_reserve.data.segments import Cut, Format, cuts, extract
from twinstep_zoo.merlot_reserve.data.spectrogram import HOP, RATE, log_mel
from twinstep_zoo.merlot_reserve.data.subtitles import Word

FORM = Format(2.0, (288, 512))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "videos"


@pytest.fixture
def videos(root, tmp_path):
    def call(kind=Videos, **settings):
        settings = {"segment_seconds": 1.0, "cache": str(tmp_path / "cache")} | settings
        return kind(root=str(root), **settings).open()

    return call


def segments_of(path, *wanted, words=()):
    found = dict(extract(path, wanted, words, media.survey(path).peak, FORM))
    return [found[number] for number in range(len(wanted))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"fps": Fraction(30000, 1001), "rate": 44100, "layout": "stereo"}),
        ("a.mp4", {"fps": 10, "rate": 48000, "layout": "5.1", "volume": 0.02}),
        ("a.webm", {"fps": 60, "rate": 48000, "layout": "stereo"}),
        ("a.mkv", {"fps": 10, "rate": 8000, "sound_from": 1}),
        ("a.mkv", {"fps": 10, "rate": 96000, "layout": "7.1", "origin": 3}),
        *((f"a.{s}", {"fps": 25, "rate": 48000}) for s in ("mpeg", "ts", "flv", "wmv", "ogv")),
    ],
    ids=str,
)
def test_picture_and_sound_keep_their_time_and_level_in_any_format(tmp_path, name, options):
    path = write_film(tmp_path / name, **options)
    time = np.arange(6 * RATE) / RATE
    tone = np.sin(2 * np.pi * 1000 * time) * (time >= TONE_FROM) * (time < TONE_TO)
    wanted = Cut(1.5), Cut(0.5, speed=2), Cut(0.7)
    for (start, speed), segment in zip(wanted, segments_of(path, *wanted), strict=True):
        expected = log_mel(tone[round(start * RATE) :][: 2 * speed * RATE], speed).max(1)
        found = segment.spectrogram.max(1)
        assert found.shape == (1 + 2 * RATE // HOP,)
        assert np.sum((found > 7) != (expected > 7)) <= 2
        assert found.max() == pytest.approx(expected.max(), abs=0.5)
        assert np.mean(segment.frame) == pytest.approx(brightness(start + speed), abs=5)


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    path = write_film(tmp_path / "a.mp4")
    clean, data = media.survey(path), path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert media.survey(path) == clean


def test_a_frame_is_upright_trimmed_and_shrunk(tmp_path):
    def size(name, **options):
        return segments_of(write_film(tmp_path / name, 3, 1, **options), Cut(0))[0].frame.size

    assert size("turned.mp4", rotation=90) == (24, 32)
    assert size("bordered.mp4", size=(80, 32), border=8) == (72, 32)
    assert size("dark.mp4", size=(80, 32), border=40) == (64, 32)
    assert size("large.mp4", size=(576, 720)) == (288, 360)


def test_words_go_where_their_middle_is_and_speed_up_with_their_segment(tmp_path):
    words = [Word(0.8, 1.1, "before"), Word(0.9, 1.3, "in"), Word(4.8, 5.4, "after")]
    (segment,) = segments_of(write_film(tmp_path / "a.mkv"), Cut(1.0, 2), words=words)
    assert segment.words == [pytest.approx((-0.05, 0.15, "in"))]


def test_segments_are_consecutive_and_faster_where_little_is_said():
    times = [*np.arange(10, 300, 0.5), *np.arange(300, 900, 4.0)]
    found = list(cuts([Word(t, t, "a") for t in times], 900, 5, 3, np.random.default_rng(0)))
    starts, speeds = np.array(found).T
    ends = starts + 5 * speeds
    assert 7.5 <= starts[0] <= 10 and 894 < ends[-1] <= 899
    np.testing.assert_allclose(starts[1:], ends[:-1])
    assert set(speeds[starts < 295]) == {1}
    assert 0.65 < np.mean(speeds[starts > 300] == 3) < 0.95


@pytest.mark.system
def test_memory_does_not_grow_with_a_videos_length(root, videos):
    def peak(seconds):
        shutil.rmtree(root, ignore_errors=True)
        write_subtitled(root / "a.mkv", seconds, fps=1, rate=8000)
        tracemalloc.start()
        assert len(videos(segment_seconds=5.0, max_speed=1).train) == seconds // 5 - 1
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)  # imports and caches
    assert peak(300) < peak(30) + 500_000  # the sound alone would add 24 MB


def test_unusable_videos_are_named_and_skipped_only_on_request(root, videos, capsys):
    write_subtitled(root / "good.mp4")
    whole = write_subtitled(root / "cut.mkv", 20).read_bytes()
    (root / "cut.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    write_subtitled(root / "silent.mkv", volume=0)
    write_subtitled(root / "short.mp4", 1, volume=0)
    with pytest.raises(UsageError, match=r"(?s)cut.mkv has a broken.*silent.mkv has no sound"):
        videos()
    write_subtitled(root / "mute.webm", rate=None)
    write_film(root / "deep/bare.mp4")
    write_subtitled(root / "text.mp4").write_text("not a video")
    with pytest.raises(UsageError, match=r"dataset.skip_damaged=true") as refusal:
        videos()
    named = "mute.webm has no sound", "deep/bare.mp4 has no subtitles", "text.mp4 has a broken"
    assert all(each in str(refusal.value) for each in named)
    alone = len(videos(include=("good.mp4",), max_speed=1).train)
    for _ in ("prepared", "cached"):
        assert len(videos(skip_damaged=True, max_speed=1).train) == alone >= 4
        said = "".join(capsys.readouterr())
        assert all(each in said for each in (*named, "cut.mkv", "silent.mkv", "short.mp4"))
    with pytest.raises(UsageError):
        videos(max_speed=1)


def test_only_new_or_changed_videos_are_prepared_and_moving_changes_nothing(root, videos, tmp_path):
    def stamps():
        return {(p.name, p.stat().st_mtime_ns) for p in tmp_path.glob("cache/videos/*.segments")}

    write_subtitled(root / "a.mkv")
    first, before = videos(), stamps()
    moved = shutil.copytree(root, tmp_path / "moved")
    write_subtitled(root / "val/b.MP4")
    assert (len(videos().train), len(videos().val)) == (len(first.train),) * 2
    assert before < stamps() and len(stamps()) == 2
    (root / "a.srt").write_text((root / "a.srt").read_text().replace("w", "x"))
    assert videos().train.store[0].words[0].text.startswith("x")
    shutil.rmtree(tmp_path / "cache/videos")
    assert videos().train.store[0].words
    settings = {"segment_seconds": 1.0, "cache": str(tmp_path / "cache")}
    assert Videos(root=str(moved), **settings).open().fingerprint == first.fingerprint


def test_subtitles_and_descriptions_are_found_as_downloaders_name_them(root, videos):
    write_film(root / "talk [x].mkv")
    write_subtitles(root / "talk [x].en.srt")
    (root / "talk [x].info.json").write_text(json.dumps({"title": "T", "tags": ["a", "b"], "n": 1}))
    assert videos().train.metadata(0) == {"title": "T", "tags": "a, b"}
    write_subtitles(root / "talk [x].pt-BR.vtt")
    with pytest.raises(UsageError, match="several subtitles"):
        videos()
    assert len(videos(language="pt-BR").train)


def test_whole_videos_are_held_out(root, videos):
    for name in "abc":
        write_subtitled(root / f"{name}.mkv", fps=1)
    data = videos(takes=2)
    assert (len(data.train.takes), len(data.val.takes)) == (4, 2)
    assert not set(data.train.takes[:, 2]) & set(data.val.takes[:, 2])
    for settings in ({"held_out": ("z*",)}, {"held_out": ("*",)}):
        with pytest.raises(UsageError, match=r"dataset\.held_out"):
            videos(takes=2, **settings)


def test_questions_are_about_pictures_too_and_a_bad_one_is_named(root, videos):
    from PIL import Image

    write_film(root / "a.mkv", fps=2)
    Image.new("RGB", (40, 30), "white").save(root / "b%d.png")
    asked = {"question": "q", "answers": ["x", 2], "label": 1}
    rows = [asked | {"video": "a.mkv", "start": 4}, asked | {"video": "b%d.png"}]

    def questions(*rows, **settings):
        text = "\r\n".join(map(json.dumps, rows))
        (root / "questions.jsonl").write_text(text, encoding="utf-8-sig")
        return videos(VideoQuestions, val_fraction=0.0, **settings).train

    found = questions(*rows, reads="frames")
    assert found.question(0).answers == ["x", "2"]
    shown = [np.mean(each.frame) for number in (0, 1) for each in found.segments(number)]
    assert shown == pytest.approx([brightness(4.5), brightness(5.5), 255], abs=4)
    with pytest.raises(UsageError, match=r"b%d.png has no sound"):
        questions(*rows)
    with pytest.raises(UsageError, match="line 2 needs `label`, from 0 to 1"):
        questions(rows[0], rows[0] | {"label": 2})


def test_the_built_in_videos_take_at_most_three_megabytes():
    assert sum(path.stat().st_size for path in Slideshow().folder.rglob("*.*")) <= 3e6
