"""Prints a run's results after it has ended."""

from collections.abc import Mapping

from twinstep import terminal
from twinstep.runs.folder import RunFolder


def show_result(run: RunFolder) -> None:
    state = run.state()
    show_metrics(state.metrics)
    if state.status == "finished":
        terminal.say(f"Finished at step {state.step}: {run}", style="bold green")
    else:
        terminal.say(f"Stopped at step {state.step}: {run}")
        terminal.say(
            "To continue, repeat the command without run.stop_at, and with run.dir="
            f"{run} in the place of run.fresh."
            if run.stored_config()["run"]["fresh"]
            else "To continue, repeat the command, without run.stop_at."
        )


def show_metrics(metrics: Mapping[str, float | None]) -> None:
    grid: dict[str, dict[str, float | None]] = {}
    for key, value in metrics.items():
        prefix, _, name = key.partition("/")
        if prefix != "time" and key not in ("train/examples", "train/epoch"):
            grid.setdefault(name, {})[prefix] = value
    columns = list(dict.fromkeys(key.partition("/")[0] for key in metrics if key[:5] != "time/"))
    if grid:
        rows = ([name, *map(values.get, columns)] for name, values in grid.items())
        terminal.table(["", *columns], rows)
