"""Logs to Weights & Biases, with one run there for each run folder, on Twinstep's own step axis."""

import contextlib
import html
import os
import shutil
import socket
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb

from twinstep import terminal
from twinstep.config.schema import Config, TrackerConfig
from twinstep.config.validation import from_dict
from twinstep.runs import provenance
from twinstep.runs.folder import RunFolder


class WandbTracker:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self._config, self._folder = config, run
        self._source = provenance.source_files()

    def open(self) -> None:
        mode = chosen_mode(self._config.tracker)
        obstacle = obstacle_to_recording_online() if mode == "online" else None
        try:
            self._run = self._init("offline" if obstacle else mode)
        except wandb.errors.Error as error:
            if obstacle or mode != "online":
                raise
            obstacle = f"it refused the run ({error})"
            wandb.teardown()
            self._run = self._init("offline")
        self._run.define_metric("*", step_metric="step")
        self._log_code()
        if obstacle or mode == "offline":
            folder = terminal.pasteable(self._folder.path / "wandb")
            because = f", because {obstacle}" if obstacle else ""
            terminal.say(f"W&B records offline{because}. To upload: wandb sync {folder}/offline-*")
        elif mode == "online":
            terminal.say(f"W&B: {self._run.url}")

    def _log_code(self) -> None:
        with tempfile.TemporaryDirectory() as root:
            for name, path in self._source.items():
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(root, name))
            self._run.log_code(root, f"source-{self._run.id}")

    def _init(self, mode: Any) -> Any:
        state, env = self._folder.state(), os.environ
        # The stored settings have placeholders instead of secrets.
        stored = self._folder.stored_config()
        settings = from_dict(TrackerConfig, stored["tracker"])
        own_name = f"{self._config.run.experiment}/{self._folder.path.name}"
        return wandb.init(
            id=state.id,
            resume="allow",  # Offline it is recorded, so that a sync appends each later attempt.
            mode=mode,
            dir=self._folder.path,
            project=settings.project or env.get("WANDB_PROJECT", "twinstep"),
            entity=settings.entity,
            name=settings.name or env.get("WANDB_NAME", own_name),
            notes=settings.notes,
            tags=settings.tags or None,
            group=env.get("WANDB_RUN_GROUP", state.sweep),
            config=stored,
            allow_val_change=True,
            settings=wandb.Settings(silent=True, console="off", init_timeout=30, save_code=False),
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def picture(self, step: int, name: str, path: Path) -> None:
        self._run.log({"step": step, name: wandb.Image(str(path))})

    def text(self, step: int, name: str, path: Path) -> None:
        verbatim = f"<pre>{html.escape(path.read_text('utf-8'))}</pre>"
        self._run.log({"step": step, name: wandb.Html(verbatim)})

    def close(self, status: str, metrics: Mapping[str, float | None]) -> None:
        self._run.summary.update({**metrics, "status": status})
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if status in ("finished", "stopped") else 1)
        wandb.teardown()


@contextlib.contextmanager
def session() -> Iterator[None]:
    """Ends the client's own process afterwards, for a caller that opens no run."""
    try:
        yield
    finally:
        wandb.teardown()


def chosen_mode(settings: TrackerConfig) -> str:
    """Returns `tracker.mode`, or else what the client reads in its variables and its files."""
    given: dict[str, Any] = {"mode": settings.mode} if settings.mode else {}
    return str(wandb.setup(wandb.Settings(silent=True, **given)).settings.mode)


def obstacle_to_recording_online(verify: bool = False) -> str | None:
    """Says why recording online would prompt or hang, or returns None.

    With `verify`, the server is also asked whether it accepts the credentials.
    """
    try:
        if not wandb.login(prompt=False, verify=False):
            return "there are no credentials (run `wandb login`)"
        if host := _unreachable_host():
            return f"{host} cannot be reached"
        if verify:
            wandb.teardown()  # The client does not verify credentials that it has loaded already.
            wandb.setup(wandb.Settings(silent=True, mode="online"))
            wandb.login(prompt=False, verify=True)
    except wandb.errors.AuthenticationError as error:
        return f"the credentials are refused ({str(error).splitlines()[0]}; run `wandb login`)"
    return None


def _unreachable_host() -> str | None:
    url = urlsplit(wandb.setup().settings.base_url)
    proxy = urllib.request.getproxies().get(url.scheme)
    if proxy and not urllib.request.proxy_bypass(url.netloc):
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    try:
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), timeout=5).close()
    except OSError:
        return str(url.hostname)
    return None
