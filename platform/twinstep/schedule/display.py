"""Prints a schedule as a table of phases."""

from twinstep import terminal
from twinstep.config.schema import ScheduleConfig
from twinstep.contracts.step import Phase
from twinstep.schedule.timeline import Timeline


def show_schedule(timeline: Timeline, schedule: ScheduleConfig) -> None:
    def remarks(phase: Phase) -> str:
        until = phase.name in schedule.phases and schedule.phases[phase.name].until
        frozen = phase.freeze and f"frozen: {', '.join(phase.freeze)}"
        return "; ".join(each for each in (until and f"until {until}", frozen) if each)

    def course(knob: str, start: int, end: int) -> str:
        if start == end:
            return ""
        first, last = (f"{timeline.at(step).knobs[knob]:.3g}" for step in (start, end - 1))
        return first if first == last else f"{first} → {last}"

    knobs = list(dict.fromkeys(timeline.rates(timeline.phases[0].active[:1]) + timeline.scheduled))
    rows = [
        [
            phase.name,
            f"{phase.start + 1}–{phase.end}" if phase.end > phase.start else "those left",
            *(course(knob, phase.start, phase.end) for knob in knobs),
            remarks(phase),
        ]
        for phase in timeline.possible_phases
    ]
    terminal.table(["phase", "steps", *knobs, ""], rows)
