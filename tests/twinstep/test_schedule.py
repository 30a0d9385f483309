import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinstep import UsageError
from twinstep.config.optimizer import OptimizerConfig
from twinstep.config.schema import ScheduleConfig
from twinstep.config.validation import from_dict
from twinstep.schedule.timeline import Timeline


def timeline(steps, kept=None, **phases):
    schedule = from_dict(ScheduleConfig, {"steps": steps, "phases": phases})
    return Timeline(schedule, OptimizerConfig(lr=2.0), {"w": 0.0}, lambda: 4, kept)


def values(line, knob="w"):
    return [line.at(step).knobs[knob] for step in range(line.steps)]


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (3, [3, 3, 3, 3, 3, 3]),
        ({"shape": "constant", "to": 3}, [3, 3, 3, 3, 3, 3]),
        ({"from": 0, "to": 8, "over": 4}, [0, 2, 4, 6, 8, 8]),
        ({"shape": "cosine", "from": 4, "to": 0, "over": 3}, [4, 3, 1, 0, 0, 0]),
        ({"shape": "exponential", "from": 8, "to": 1, "over": 3}, [8, 4, 2, 1, 1, 1]),
        ({"shape": "staircase", "from": 8, "factor": 0.5, "every": "0.5epoch"}, [8, 8, 4, 4, 2, 2]),
    ],
)
def test_curves(curve, expected):
    assert values(timeline(6, only={"knobs": {"w": curve}})) == pytest.approx(expected)


def test_a_curve_spans_phases_and_the_next_starts_where_it_stands():
    line = timeline(
        "2epochs",
        a={"length": 2, "knobs": {"w": {"to": 8, "over": "rest"}, "lr": {"from": 0, "to": 1}}},
        b={},
        c={"length": "50%", "knobs": {"w": {"to": 0}}},
    )
    assert values(line) == [0, 1, 2, 3, 4, 3, 2, 1]
    assert values(line, "lr") == [0, 1, 2, 2, 2, 2, 2, 2]
    assert [line.at(step).phase.name for step in range(8)] == list("aabbcccc")


@given(st.integers(10, 10**7), st.lists(st.integers(10, 90), min_size=1, max_size=4, unique=True))
def test_shares_tile_any_run(steps, cuts):
    edges = [0, *sorted(cut // 10 * 10 for cut in cuts), 100]
    shares = [b - a for a, b in itertools.pairwise(edges) if b > a]
    phases = timeline(steps, **{f"p{n}": {"length": f"{s}%"} for n, s in enumerate(shares)}).phases
    assert [0, *(phase.end for phase in phases)] == [*(phase.start for phase in phases), steps]
    for phase, share in zip(phases, shares, strict=True):
        assert abs(phase.end - phase.start - steps * share / 100) <= 1


def test_kept_phases_keep_their_lengths_and_the_last_takes_the_rest():
    line = timeline(200, {"a": 10, "b": 60}, a={"length": "10%"}, b={}, c={"length": "30%"})
    assert [phase.end for phase in line.phases] == [10, 70, 200]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ({"a": {}, "b": {}}, "only one length can be rest"),
        ({"a": {"length": 3}}, "give one phase the length rest"),
        ({"a": {"knobs": {"w": {"shape": "exponential", "to": 1}}}}, "from 0.0 to 1.0"),
        ({"a": {"knobs": {"w": {"to": 1, "factor": 2}}}}, "factor has no effect"),
        ({"a": {"knobs": {"clip": 0.5}}}, "clip, which is not set"),
        ({"a": {"start": ["critic"]}}, "not an update"),
    ],
)
def test_schedules_that_make_no_sense_are_refused(phases, message):
    with pytest.raises(UsageError, match=message):
        timeline(10, **phases)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ({"from": 0, "to": 10, "stretch": -1}, [0, 2, 4, 6, 8, 10]),
        ({"from": 6, "to": 0, "hold": 0.5}, [6, 6, 6, 6, 4, 2]),
        ({"shape": "exponential", "from": 8, "to": 2, "over": 2, "plus": 1}, [9, 5, 3, 3, 3, 3]),
    ],
)
def test_curves_stretch_hold_and_shift(curve, expected):
    assert values(timeline(6, only={"knobs": {"w": curve}})) == pytest.approx(expected)


def test_unrounded_curves_begin_between_steps_and_extension_keeps_the_phases():
    phases = {"a": {"length": "25%"}, "b": {"length": "40%", "knobs": {"w": {"to": 4}}}, "c": {}}

    def unrounded(steps, kept=None):
        schedule = from_dict(ScheduleConfig, {"steps": steps, "phases": phases, "rounding": "none"})
        return Timeline(schedule, OptimizerConfig(), {"w": 0.0}, int, kept)

    assert values(unrounded(10)) == pytest.approx([0, 0, 0, 0.5, 1.5, 2.5, 3.5, 4, 4, 4])
    assert [phase.end for phase in unrounded(10).phases] == [3, 7, 10]
    assert [phase.end for phase in unrounded(20, {"a": 3, "b": 4}).phases] == [3, 7, 20]


@given(
    st.sampled_from(["linear", "cosine", "exponential"]),
    st.tuples(st.floats(0.01, 10), st.floats(0.01, 10)),
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
)
def test_any_curve_goes_one_way_from_where_the_knob_stands_and_then_holds(shape, ends, lengths):
    (first, last), (before, over) = ends, lengths
    curve = {"shape": shape, "to": last, "over": over}
    line = timeline(
        before + over + 3, a={"length": before, "knobs": {"w": first}}, b={"knobs": {"w": curve}}
    )
    found = values(line)
    assert found[: before + 1] == pytest.approx([first] * (before + 1))
    assert found[-3:] == pytest.approx([last] * 3)
    assert found == pytest.approx(sorted(found, reverse=last < first))
