import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinstep_zoo.merlot_reserve.data.cues import parse
from twinstep_zoo.merlot_reserve.data.subtitles import Reading, Unusable, read_words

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


def srt(*cues):
    """Takes each cue's start, end and text."""
    stamped = (f"00:00:{a:06.3f} --> 00:00:{b:06.3f}\n{text}\n" for a, b, text in cues)
    return "\n".join(f"{n}\n{cue}" for n, cue in enumerate(stamped, 1))


def in_a_row(*texts):
    return srt(*((2 * n, 2 * n + 2, text) for n, text in enumerate(texts)))


def text_of(words):
    return " ".join(word.text for word in words)


@pytest.mark.parametrize(
    "timing",
    [
        "00:00:02,000 -> 00:00:04,000",
        "00:00:02,000 —> 00:00:04,000",
        "00:00:02,000 --&gt; 00:00:04,000",
        "00: 00: 02,000 - -> 00: 00: 04,000",
        "00\uff1a00\uff1a02\uff0c000 --> 00\uff1a00\uff1a04\uff0c000",
        "00:00:02:000 --> 00:00:04:000",
        "00.00.02.000 --> 00.00.04.000",
        "0:0:2 --> 0:0:4",
        "2.000 --> 4.000",
        "00:00:01,1000 --> 00:00:04,000",
        "0:00:02.000,0:00:04.000",
        "\ufeff2 00:00:02,000 --> 00:00:04,000",
    ],
)
def test_times_are_read_as_people_and_translators_type_them(read, timing):
    clean = in_a_row("a", "b c", "d")
    assert read(clean.replace("2\n00:00:02.000 --> 00:00:04.000", timing)) == read(clean)


@pytest.mark.parametrize(
    ("timing", "fault"),
    [
        ("00:00:0x.000 --> 00:00:04.000", "have times that cannot be read"),
        ("00:00:02.000 --> later", "have times that cannot be read"),
        ("00:00:02.000 -->", "have times that cannot be read"),
        ("50 --> 100", "have times that cannot be read"),
        ("start --> end", "have times that cannot be read"),
        ("--> 00:00:04.000", "have times that cannot be read"),
        ("00:00:09.000 --> 00:00:04.000", "end before they start"),
        ("-00:00:09.000 --> -00:00:04.000", "end before the video starts"),
    ],
)
def test_an_odd_cue_costs_only_itself_and_is_named(read, timing, fault, capsys):
    words = read(in_a_row("a", "b", "c").replace("00:00:02.000 --> 00:00:04.000", timing))
    assert words == [(0, 2, "a"), (4, 6, "c")]
    assert f"skipped 1 cue(s) that {fault}: a.vtt line 6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (srt((2, 1, "a"), (4, 3, "b"), (5, 6, "c")), "2 of 3 cues that end before.*line 2"),
        ("WEBVTT\n", "without a word"),
    ],
)
def test_a_file_that_is_mostly_odd_is_refused(read, text, problem):
    with pytest.raises(Unusable, match=problem):
        read(text)


SAID = {
    "lingering": (srt((0, 5, "a b c"), (2, 7, "d e f"), (4, 9, "g h")), "a b c d e f g h"),
    "at once": (srt((1, 9, "a b c"), (1, 8, "d e f")), "a b c d e f"),
    "out of order": (srt((4, 6, "c"), (0, 2, "a"), (2, 4, "b")), "a b c"),
    "mistyped end": (srt((0, 59, "a b c"), (2, 4, "d"), (4, 6, "e")), "a b c d e"),
    "duplicate": (srt((0, 2, "a"), (0, 2, "a"), (2, 4, "b")), "a b"),
    "before the start": ("-00:00:01,000 --> 00:00:01,000\na b\n", "a b"),
    "text beside the times": ("00:01.000 --> 00:02.000 line:0 a b\n", "a b"),
    "times in the text": (
        in_a_row("from 9:30 --> lunch", "at 10:45"),
        "from 9:30 --> lunch at 10:45",
    ),
    "joined files": (f"WEBVTT\n\n{srt((0, 1, 'a'))}\nWEBVTT\nKind: x\n\n{srt((1, 2, 'b'))}", "a b"),
    "said twice": (in_a_row("No.", "No.", "Why?", "So"), "No. No. Why? So"),
    "rolled up": (in_a_row("a b", "a b\nc d", "", "c d\ne"), "a b c d e"),
    "painted on": (in_a_row("a", "a b", "a b c"), "a b c"),
    "sliding": (in_a_row("a b c", "b c d", "c d e"), "a b c d e"),
    "dialogue": (in_a_row("- Yes?\n-No, -5.", "&gt;&gt; Well >> so"), "Yes? No, -5. Well so"),
    "speakers": (in_a_row("[SPEAKER_00]: a", "b", "c", "d", "MR. LEE: e"), "a b c d e"),
    "meeting": (in_a_row("Ann Lee: a", "Bo: b"), "a b"),
    "colon": (
        in_a_row("Remember: a", "HE SAID: GO", "b", "c", "d"),
        "Remember: a HE SAID: GO b c d",
    ),
    "sounds": (in_a_row("[Music]", "(sighs) a (or b)", "♪ c ♪ [door\nslams]"), "a (or b) c"),
    "comparisons": (in_a_row("x <y and z> 3", "a <b or c> d"), "x <y and z> 3 a <b or c> d"),
    "tags": (in_a_row('<SPAN id="x">a</SPAN> <v.loud Bo Li><c.x.y>b</c> <laughter>'), "a b"),
    "terminal colours": (in_a_row("\x1b[32ma\x1b[0m b"), "a b"),
    "chorus": (in_a_row(*["row row your boat"] * 3), " ".join(["row row your boat"] * 3)),
    "blank after the times": ("".join(f"0:0{n} --> 0:0{n + 1}\n\n{n}a\n" for n in (1, 2)), "1a 2a"),
    "empty and named": ("one\n0:01 --> 0:02\n\ntwo\n0:02 --> 0:03\na\n", "a"),
    "numbers in the text": (in_a_row("a\n2\nb", "c\n\nd\n\n1984", "e"), "a 2 b c d 1984 e"),
    "curly quotes": (in_a_row("it\u2019s\u00a0so"), "it's so"),
    "styling": (in_a_row("{y:i}a &lt;i&gt;b&lt;/i&gt; < i >c< /i >\x00"), "a b c"),
}


@pytest.mark.parametrize(("text", "said"), SAID.values(), ids=SAID)
def test_the_words_are_those_that_are_said_in_their_order(read, text, said):
    assert text_of(read(text)) == said


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("1\nlost\n\n2\n0:00 --> 0:02\na\n\n3\n0:04 --> 0:06\nc\n", 1),
        ("1\n0:00 --> 0:02\na\n\n2\nlost\n\n3\n0:04 --> 0:06\nc\n", 5),
        ("1\n0:00 --> 0:02\na\n2\nlost\n3\n0:04 --> 0:06\nc\n", 4),
        ("1\n0:00 --> 0:02\na\n\n2\n0:04 --> 0:06\nc\n\n3\nlost\n", 9),
        ("WEBVTT\n\n0:00 --> 0:02\na\n\nlost\n\n0:04 --> 0:06\nc\n", 6),
    ],
)
def test_a_cue_without_times_joins_no_other_and_is_named(read, text, line, capsys):
    assert read(text) == [(0, 2, "a"), (4, 6, "c")]
    assert f"skipped 1 cue(s) that have no times: a.vtt line {line}" in capsys.readouterr().err


def test_an_interjection_follows_the_cue_around_it_which_keeps_its_time(read, capsys):
    turn = " ".join(f"word{n}" for n in range(12))
    words = read(srt((0, 10, turn), (2, 2.5, "yeah"), (5, 6, "hm"), (10, 12, "next")))
    assert text_of(words) == f"{turn} yeah hm next"
    assert (words[0].start, words[11].end) == pytest.approx((0, 10 * 73 / 79))
    assert words[-1] == (10, 12, "next")
    assert "skipped 2 time(s) of cues inside a longer cue" in capsys.readouterr().err


def test_words_that_are_dropped_as_shown_again_are_counted(read, capsys):
    assert text_of(read(in_a_row("a b c d", "a b c d e", "f"))) == "a b c d e f"
    assert "1 repeat(s) of words that the cue before shows: a.vtt a b c" in capsys.readouterr().err


def test_a_lingering_cue_ends_with_the_next_and_cues_at_once_share_their_time(read):
    words = read(srt((0, 9, "a"), (2, 6, "b"), (2, 4, "ccc")))
    assert words == [(0, 2, "a"), (2, 3, "b"), (3, 6, "ccc")]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 29)), min_size=1, max_size=6))
def test_cues_never_interleave_however_they_overlap(tmp_path_factory, spans):
    cues = [(a / 8, (a + b) / 8, f"a{n} b{n} c{n}") for n, (a, b) in enumerate(spans)]
    (path := tmp_path_factory.getbasetemp() / "overlapping.srt").write_text(srt(*cues))
    in_order = sorted(cues, key=lambda cue: cue[0])
    assert text_of(read_words(path)) == " ".join(text for _, _, text in in_order)


def test_a_run_of_format_1_gets_the_words_that_it_began_with(tmp_path):
    (path := tmp_path / "a.srt").write_text(srt((0, 4, "a b"), (0, 4, "c d"), (5, 6, "[Music]")))
    assert text_of(read_words(path, Reading(format_1=True))) == "a c b d [Music]"


PIECES = ["a", "b", "7", " ", "\n", "\n\n", "<i>", "<00:01.500>", "&nbsp;", "&#32;", "<", "NOTE"]
PIECES += ["[", "]", "A:", "- "]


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


def test_a_drawing_has_no_words():
    (cue,) = parse(["00:01.000 --> 00:02.000", r"{\p1}m 0 0 l 9 0{\p0}hello"])
    assert cue.words == ["hello"]
