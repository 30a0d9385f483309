"""Prints a run's results after it has ended."""

from collections.abc import Mapping, Sequence

from twinstep import terminal
from twinstep.results import tables
from twinstep.results.records import Record, own_records
from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import read_rows


def show_result(run: RunFolder, main_metrics: Sequence[str] | None = None) -> None:
    """Prints the main metrics, all the others, and how the run ended.

    `main_metrics` are those of the present command, if the run has stored others.
    """
    [record] = own_records([run])
    record = record if main_metrics is None else record.declaring(main_metrics)
    _show_main_metrics(record)
    show_metrics(record.metrics)
    for warning in tables.warnings([record]):
        terminal.warn(warning)
    if record.stopped_early:
        terminal.say(record.stopped_early)
        ending = f"Finished at step {record.step} of {record.steps}, early: {run}"
        terminal.say(ending, style="bold green")
    elif record.status == "finished":
        terminal.say(f"Finished at step {record.step}: {run}", style="bold green")
    else:
        terminal.say(f"Stopped at step {record.step}: {run}")
        terminal.say(
            "To continue, repeat the command without run.stop_at, and with run.dir="
            f"{run} in the place of run.fresh."
            if record.settings["run.fresh"]
            else "To continue, repeat the command, without run.stop_at."
        )


def _show_main_metrics(record: Record) -> None:
    best = record.best
    wanted = dict.fromkeys([*record.declared_metrics, *([best.metric] if best else [])])
    if not (names := [name for name in wanted if name in record.metrics]):
        return
    values = {"last": record.metrics}
    if best:
        rows = (row for row in read_rows(record.run.metrics_file) if row["step"] == best.step)
        at_best = {name: value for row in rows for name, value in row.items()}
        values[f"at step {best.step} (best {best.metric})"] = at_best
    lines = [[name, *(_value(each, name) for each in values.values())] for name in names]
    terminal.table(["main metric", *values], lines)
    terminal.say("")


def _value(metrics: Mapping[str, float | None], name: str) -> float | str | None:
    return tables.NOT_FINITE if metrics.get(name, 0) is None else metrics.get(name)


def show_metrics(metrics: Mapping[str, float | None]) -> None:
    grid: dict[str, dict[str, float | str | None]] = {}
    for key in metrics:
        prefix, _, name = key.partition("/")
        if prefix != "time" and key not in ("train/examples", "train/epoch"):
            grid.setdefault(name, {})[prefix] = _value(metrics, key)
    columns = list(dict.fromkeys(key.partition("/")[0] for key in metrics if key[:5] != "time/"))
    if grid:
        rows = ([name, *map(values.get, columns)] for name, values in grid.items())
        terminal.table(["", *columns], rows)
