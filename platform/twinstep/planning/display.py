"""Prints the results of `plan` as text and tables."""

from collections.abc import Callable
from typing import Any

from twinstep import terminal
from twinstep.training.optimizer_summary import show_optimizers

Estimate = dict[str, Any]

_BARS = "▁▂▃▄▅▆▇█"
_MOST_PARTS = 12
_ACTIONS = {
    "start": "would start in {folder}",
    "continue": "would continue {folder} from step {step:,}",
    "done": "has nothing left to do: {folder} is at step {step:,}",
    "busy": "is already under way in {folder}. {reason}",
    "refused": "would be refused: {reason}",
    "unknown": "may start or continue. {reason}",
}


def show_plan(plan: Estimate) -> None:
    backend, data = plan["backend"], plan["data"]
    devices = backend["nodes"] * backend["devices"]
    layout = f"{devices} devices on {backend['nodes']} node(s), {backend['sharding']}"
    if backend["sharding"] == "hsdp":
        layout += f" in groups of {backend['shards']}"
    terminal.say(
        f"{plan['experiment']} on {backend['name']}: {layout if devices > 1 else '1 device'}, "
        f"{backend['precision']}",
        style="bold",
    )
    for need in plan["needs"]:
        terminal.say(f"It needs {need['experiment']}, which {_action(need)}")
    terminal.say(f"The run {_action(plan['run'])}")
    if data["absent"]:
        terminal.say(f"The data is taken as declared: {data['absent']}")
    at_once = plan["batch_size"] // devices // backend["microbatches"]
    length = _count(plan["steps"]) + " steps" if plan["steps"] else f"{plan['length']} in steps"
    epochs = f"{plan['epochs']:,.4g} epochs" if plan["epochs"] else "Unknown epochs"
    terminal.say(
        f"{length} of {plan['batch_size']:,} examples, {at_once:,} on a device at once. "
        f"{epochs} over {_count(plan['data']['examples'])} examples.\n"
    )
    _show_phases(plan["phases"])
    _show_parameters(plan["parameters"])
    _show_sizes(plan)
    if plan["compiled"]:
        _show_compiled(plan["compiled"])
    if device := plan["device"]:
        terminal.say(_fit(plan), style="green" if device["fits"] else "yellow")
        if device["fits"] and plan["compiled"] and plan["compiled"]["peak"] > device["usable"]:
            terminal.warn("The step as compiled for CPUs would not fit, so doubt that estimate.")
    for reason in plan["unknown"]:
        terminal.say(f"Unknown: {reason}", style="yellow")
    if plan["measured"]:
        _show_measured(plan["measured"], plan["steps"])


def show_sweep(plans: list[Estimate]) -> None:
    keys = list(dict.fromkeys(key for plan in plans for key in plan["varied"]))
    rows = [
        [
            *map(plan["varied"].get, keys),
            plan["run"]["action"],
            _count(plan["steps"]),
            _count(plan["parameters"] and plan["parameters"]["total"]),
            _bytes(plan["memory"] and plan["memory"]["peak"]),
            _flops(plan["flops"]),
            plan["run"]["folder"] and terminal.pasteable(plan["run"]["folder"]),
        ]
        for plan in plans
    ]
    header = [*keys, "action", "steps", "parameters", "peak", "FLOPs", "folder"]
    if plans[0]["compiled"]:
        header += ["compiled peak", "sent"]
        for row, plan in zip(rows, plans, strict=True):
            row += [_bytes(plan["compiled"][key]) for key in ("peak", "sent")]
    if device := plans[0]["device"]:
        header += [f"fits {device['card']}"]
        for row, each in zip(rows, (plan["device"] for plan in plans), strict=True):
            remedy = each["overrides"] and f"with {' '.join(each['overrides'])}"
            row += ["yes" if each["fits"] else remedy or "no"]
    terminal.table(header, rows)
    for reason in dict.fromkeys(reason for plan in plans for reason in plan["unknown"]):
        terminal.say(f"Unknown: {reason}", style="yellow")


def _action(run: Estimate) -> str:
    folder = run["folder"] and terminal.pasteable(run["folder"])
    return _ACTIONS[run["action"]].format(**run | {"folder": folder})


def _show_phases(phases: list[Estimate]) -> None:
    def span(phase: Estimate) -> str:
        if phase["steps"] is None:
            return f"unknown ({phase['length']})"
        first, last = phase["start"] + 1, phase["start"] + phase["steps"]
        return f"{first:,}–{last:,}" if phase["steps"] else "those left"

    rows = [
        [
            phase["name"],
            span(phase),
            _count(phase["trained"]),
            _flops(phase["flops_per_step"]),
            ", ".join(phase["updates"]),
            ", ".join(phase["freeze"]),
        ]
        for phase in phases
    ]
    _table(["phase", "steps", "trained", "FLOPs a step", "updates", "frozen"], rows)
    for phase in (each for each in phases if each["until"]):
        terminal.say(f"{phase['name']} ends sooner if {phase['until']}. The plan assumes not.\n")
    if knobs := list(phases[0]["curves"]):
        courses = [[knob, *_courses([phase["curves"][knob] for phase in phases])] for knob in knobs]
        _table(["knob", *(phase["name"] for phase in phases)], courses)


def _courses(curves: list[list[list[float]]]) -> list[str]:
    """Draws each phase's part of a knob's curve, all to one scale."""
    everything = [value for curve in curves for _, value in curve]
    low, high = min(0, *everything), max(everything)

    def course(values: list[float]) -> str:
        if not values:
            return ""
        if min(values) == max(values):
            return f"{values[0]:.3g}"
        bars = "".join(_BARS[round(7 * (value - low) / (high - low))] for value in values[::2])
        return f"{values[0]:.3g} {bars} {values[-1]:.3g}"

    return [course([value for _, value in curve]) for curve in curves]


def _show_parameters(counts: Estimate | None) -> None:
    if not counts:
        terminal.say("Parameters: unknown")
        return
    kinds = [kind for kind in ("trained", "frozen", "fixed") if counts[kind]]
    parts = sorted(counts["parts"].items(), key=lambda item: -sum(item[1].values()))
    if len(rest := parts[_MOST_PARTS:]) > 1:
        together = {kind: sum(part[kind] for _, part in rest) for kind in kinds}
        parts[_MOST_PARTS:] = [(f"{len(rest)} more", together)]
    rows = [
        [name, *(f"{part[kind]:,}" if part[kind] else "" for kind in kinds)]
        for name, part in (*parts, ("all", counts))
    ]
    beside = f", and {counts['fixed']:,} in fixed networks" if counts["fixed"] else ""
    _, *later = counts["updates"].items()
    others = "".join(f", plus {count:,} for the update {name}" for name, count in later)
    own = counts["total"] - sum(count for _, count in later)
    terminal.say(f"{own:,} parameters{others}{beside}", style="bold")
    _table(["part", *kinds], rows)
    if show_optimizers(counts["optimizers"]):
        terminal.say("")


def _show_sizes(plan: Estimate) -> None:
    if memory := plan["memory"]:
        names = {
            "weights": "weights",
            "optimizer": "optimizer",
            "ema": "EMA, on the host" if memory["on_host"] else "EMA",
            "fixed": "fixed networks",
            "gathered": "gathered from shards",
            "working": "activations and gradients",
            "peak": "estimated peak",
        }
        rows = [[name, _bytes(memory[key])] for key, name in names.items() if memory[key] != 0]
        _table(["memory a device", ""], rows)
    terminal.say(
        f"Checkpoint: {_bytes(plan['checkpoint_bytes'])}. Export: {_bytes(plan['export_bytes'])}. "
        f"FLOPs in all: {_flops(plan['flops'])}."
    )


def _show_compiled(step: Estimate) -> None:
    rows = [
        ["state and batch", _bytes(step["arguments"])],
        ["temporaries", _bytes(step["temporaries"])],
        ["peak", _bytes(step["peak"])],
        *([f"sent by {kind}", _bytes(size)] for kind, size in step["collectives"].items()),
        ["sent in a step", _bytes(step["sent"])],
    ]
    terminal.say("")
    _table(["compiled for CPUs, a device", ""], rows)


def _show_measured(measured: Estimate, steps: int | None) -> None:
    trials, seconds = measured["trials"], measured["fastest"]["seconds"]
    rows = [
        [
            *(each[key] for key in ("backend", "microbatches", "examples_at_once")),
            f"{1000 * each['seconds']:,.4g} ms" if each["seconds"] else "failed",
            "may change the results" * each["changes_results"],
        ]
        for each in trials
    ]
    terminal.say("")
    _table(["backend", "micro-batches", "examples at once", "a step", ""], rows)
    for name, failure in dict.fromkeys(
        (t["backend"], t["failure"]) for t in trials if t["failure"]
    ):
        terminal.say(f"On {name}: {failure}", style="yellow")
    whole = f", at {terminal.duration(seconds * steps)} for all steps" if steps else ""
    terminal.say(f"Fastest here{whole}: {' '.join(measured['overrides'])}", style="green")


def _fit(plan: Estimate) -> str:
    device = plan["device"]
    sizes = (
        f"{device['card']}: it needs about {_bytes(plan['memory']['peak'])}, and "
        f"{plan['backend']['name']} can use {_bytes(device['usable'])} of "
        f"{_bytes(device['memory'])}."
    )
    if device["fits"]:
        return f"The run fits {sizes}"
    if not device["overrides"]:
        return f"The run does not fit {sizes} No layout makes it fit."
    return (
        f"The run does not fit {sizes} It would need about "
        f"{_bytes(device['peak_with_overrides'])} with: {' '.join(device['overrides'])}"
    )


def _table(header: list[str], rows: list[list[Any]]) -> None:
    terminal.table(header, rows)
    terminal.say("")


def _or_unknown(write: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: "unknown" if value is None else write(value)


@_or_unknown
def _bytes(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


_count = _or_unknown("{:,}".format)
_flops = _or_unknown("{:.3g}".format)
