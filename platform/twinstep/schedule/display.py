"""Prints a schedule as a table of phases."""

from twinstep import terminal
from twinstep.schedule.timeline import Timeline


def show_schedule(timeline: Timeline) -> None:
    def course(knob: str, start: int, end: int) -> str:
        first, last = (f"{timeline.at(step).knobs[knob]:.3g}" for step in (start, end - 1))
        return first if first == last else f"{first} → {last}"

    knobs = list(dict.fromkeys(timeline.rates(timeline.phases[0].active[:1]) + timeline.scheduled))
    rows = [
        [
            phase.name,
            f"{phase.start + 1}–{phase.end}",
            *(course(knob, phase.start, phase.end) for knob in knobs),
            f"frozen: {', '.join(phase.freeze)}" if phase.freeze else "",
        ]
        for phase in timeline.phases
    ]
    terminal.table(["phase", "steps", *knobs, ""], rows)
