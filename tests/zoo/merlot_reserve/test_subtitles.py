import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinstep_zoo.merlot_reserve.data.subtitles import Unusable, read_words

VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

first
00:01.000 --> 00:02.000 align:start
<v Ann><i>café</i> <00:00:01.400><c.loud>&amp;</c> <00:00:01.500>tea

NOTE not said

00:00:03.000 --> 00:00:04.000
42
"""
SRT = """1
00:00:01,000 --> 00:00:02,000 X1:40 X2:600
{\\an8}<font color="red">café</font> &
<b>tea</b>

2
00:00:02,500 --> 00:00:02,800

3
00:00:03,000 --> 00:00:04,000
42
"""
ROLLING = """WEBVTT

00:00:00.000 --> 00:00:01.990 align:start position:0%
\x20
no<00:00:01.000><c> no</c>

00:00:01.990 --> 00:00:02.000 align:start position:0%
no no
\x20

00:00:02.000 --> 00:00:03.990 align:start position:0%
no no
he<00:00:03.000><c> said</c>

00:00:03.990 --> 00:00:04.000
he said

00:00:04.000 --> 00:00:05.000
he said so

00:00:06.000 --> 00:00:07.000
he said so
"""


@pytest.fixture
def read(tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "a.vtt").write_bytes(text.encode(encoding))
        return read_words(tmp_path / "a.vtt")

    return call


def test_word_times_are_kept_and_markup_is_not(read):
    words = read(VTT)
    assert [word.text for word in words] == ["café", "&", "tea", "42"]
    times = [time for word in words for time in word[:2]]
    assert times == pytest.approx([1, 1.4, 1.4, 1.5, 1.5, 2, 3, 4])


def test_words_without_times_share_their_cue_by_length(read):
    words = read(SRT)
    assert [word.text for word in words] == ["café", "&", "tea", "42"]
    assert [word.middle for word in words] == pytest.approx([1.2, 1.55, 1.85, 3.5])


@pytest.mark.parametrize("text", [VTT, SRT, ROLLING], ids=["vtt", "srt", "rolling"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding, newline):
    assert read(text.replace("\n", newline), encoding) == read(text)


@pytest.mark.parametrize("change", [("\n", "\r\r\n"), ("</b>\n\n", "</b>\n"), (" --> ", "-->")])
def test_careless_spacing_changes_nothing(read, change):
    assert read(SRT.replace(*change)) == read(SRT)


def test_a_rolling_caption_is_said_once_and_a_repeat_after_a_pause_twice(read):
    words = read(ROLLING)
    assert " ".join(word.text for word in words) == "no no he said so he said so"
    assert [word.start for word in words[:6]] == pytest.approx([0, 1, 2, 3, 4, 6])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SRT.replace("02,500", "0x,500"), "times that cannot be read: a.vtt, line 7"),
        (SRT.replace("02,500 -->", "02,500 ->"), "times that cannot be read: a.vtt, line 7"),
        (SRT.replace("02,800", "02,400"), "ends before it starts: a.vtt, line 7"),
        ("WEBVTT\n", "without a word"),
    ],
)
def test_damage_is_named_with_its_line(read, text, problem):
    with pytest.raises(Unusable, match=problem):
        read(text)


PIECES = ["a", "b", "7", " ", "\n", "\n\n", "<i>", "<00:01.500>", "&nbsp;", "&#32;", "<", "NOTE"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=4))
def test_any_cue_text_gives_words_inside_their_cues_or_a_message(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "drawn.vtt"
    cues = [f"00:0{n}.000 --> 00:0{n + 1}.000\n{text}\n\n" for n, text in enumerate(texts)]
    path.write_text("".join(cues))
    try:
        words = read_words(path)
    except Unusable as error:
        assert "without a word" in str(error)
    else:
        assert all(0 <= word.start <= word.end <= len(texts) for word in words)
        assert all(word.text.split() == [word.text] for word in words)


def test_accents_take_no_time_however_they_are_stored(tmp_path):
    for name, word in {"a.srt": "caf\u00e9", "b.srt": "cafe\u0301"}.items():
        (tmp_path / name).write_text(f"00:01,000 --> 00:02,000\n{word} noir\n", "utf-8")
    assert read_words(tmp_path / "a.srt") == read_words(tmp_path / "b.srt")
