"""Opens a run folder for an attempt: checks the config against it, and records the request."""

import contextlib
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep.config.schema import Config
from twinstep.config.writing import plain, training_settings
from twinstep.errors import UsageError, listing
from twinstep.runs import files, identity, provenance
from twinstep.runs.checkpoints import CheckpointStore
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import LOCK_NAME

_CONTENTS = ("config.yaml", "metrics.jsonl", "checkpoints", "export", "media", "logs", "source")


def review(config: Config, run: RunFolder) -> bool:
    """Whether there is anything to do. Raises if `config` may not continue `run`."""
    if not run.exists():
        if config.run.resume_from:
            raise UsageError(f"run.resume_from={config.run.resume_from}, but {run} has no run.")
        if taken := [name for name in _CONTENTS if (run.path / name).exists()]:
            raise UsageError(
                f"{run} has {listing(taken)} but no summary.json, so it is not a run that can "
                "continue. Name another run.dir."
            )
        return True
    summary, changes = run.summary(), identity.differences(config, run)
    if changes and not config.run.accept_changes:
        raise UsageError(
            f"{run} was trained with other settings:{identity.describe(changes)}\nTo continue it "
            f"with the new ones, add run.dir={run} run.accept_changes=true. To start anew, add "
            "run.fresh=true."
        )
    if step := _rewind(config, summary):
        if step not in (found := CheckpointStore(run).all()):
            raise UsageError(
                f"run.resume_from={step}, but {run} has checkpoints only at: "
                f"{listing(found) or 'none'}."
            )
        return True
    stop_at = config.run.stop_at
    stopped = summary["status"] == "stopped" and stop_at and summary["checkpoint"] >= stop_at
    return bool(changes) or not (stopped or summary["status"] == "finished")


def _rewind(config: Config, summary: dict[str, Any]) -> int | None:
    """A repeated command does not go back a second time."""
    return config.run.resume_from if config.run.resume_from != summary["resumed_from"] else None


@dataclass(frozen=True)
class Admission:
    run: RunFolder
    before: dict[Path, str]
    """The summary and the config as they were. A new run has neither."""
    attempts: int

    def undo(self) -> None:
        """Leaves no trace of an attempt that was refused before it began."""
        if len(self.run.summary()["attempts"]) > self.attempts:
            return
        for path, text in self.before.items():
            files.write_text(path, text)
        if not self.before:
            files.remove(self.run.logs)
            for path in (*_records(self.run), self.run.path / LOCK_NAME):
                path.unlink(missing_ok=True)


def _records(run: RunFolder) -> tuple[Path, Path]:
    return run.config_file, run.summary_file


def make_folder(path: Path) -> list[Path]:
    """Returns the folders that had to be made, deepest first."""
    made = [each for each in (path, *path.parents) if not each.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be made: {error.strerror}. Set run.root=…") from None
    return made


def remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def admit(config: Config, run: RunFolder, command: str, sweep: str | None = None) -> Admission:
    """Marks a reviewed run as queued. The caller holds its lock."""
    before = {path: path.read_text("utf-8") for path in _records(run) if path.exists()}
    if run.exists():
        summary = run.summary()
        summary |= _accept(identity.differences(config, run), summary)
    else:
        summary = _new_summary()
    summary |= _settle(config, run, summary)
    summary |= {
        "status": "queued",
        "error": None,
        "job": None,
        "sweep": sweep or summary.get("sweep"),
        "settings": training_settings(config),
        "request": {"command": command, "revision": provenance.revision()},
        "rewind_to": _rewind(config, summary) or (config.run.resume_from and summary["rewind_to"]),
        "resumed_from": config.run.resume_from,
    }
    files.write_json(run.summary_file, summary)
    run.store_config(plain(config))
    return Admission(run, before, len(summary["attempts"]))


def _new_summary() -> dict[str, Any]:
    return {
        "format_version": files.FORMAT_VERSION,
        "status": "queued",
        "step": 0,
        "steps": None,
        "metrics": {},
        "id": secrets.token_hex(6),
        "data": None,
        "phases": {},
        "kept_lengths": {},
        "checkpoint": 0,
        "checkpoint_home": ".",
        "inherited_checkpoints": {},
        "rewind_to": None,
        "resumed_from": None,
        "changes": [],
        "changed_source": [],
        "attempts": [],
    }


def _accept(changes: identity.Differences, summary: dict[str, Any]) -> dict[str, Any]:
    if not changes:
        return {}
    kept = summary["kept_lengths"]
    if identity.LENGTH_KEY in changes:
        earlier = list(summary["phases"].items())[:-1]  # the last phase takes up the new steps
        kept = {name: end - start for name, (start, end) in earlier if end <= summary["checkpoint"]}
    kept = {name: n for name, n in kept.items() if f"schedule.phases.{name}.length" not in changes}
    record = {"step": summary["checkpoint"], "time": provenance.now(), "differences": changes}
    return {"changes": [*summary["changes"], record], "kept_lengths": kept}


def kept_lengths(config: Config, run: RunFolder) -> dict[str, int]:
    """The phases whose lengths would be pinned, were `config` admitted."""
    summary = run.summary()
    return dict((summary | _accept(identity.differences(config, run), summary))["kept_lengths"])


def _settle(config: Config, run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    """Notes where the run and its checkpoints now live. A copy becomes a run of its own."""
    location = run.path.resolve()
    run_id = secrets.token_hex(6) if _is_copy(location, summary) else summary["id"]
    home = str(Path(config.checkpoint.dir, run_id)) if config.checkpoint.dir else "."
    inherited = dict(summary["inherited_checkpoints"])
    if home != summary["checkpoint_home"] and summary["checkpoint"]:
        inherited[summary["checkpoint_home"]] = summary["checkpoint"]
    return {
        "id": run_id,
        "location": str(location),
        "checkpoint_home": home,
        "inherited_checkpoints": inherited,
    }


def _is_copy(location: Path, summary: dict[str, Any]) -> bool:
    original = RunFolder(Path(summary.get("location", location)))
    try:
        return original.path.resolve() != location and original.summary()["id"] == summary["id"]
    except (UsageError, OSError):
        return False
