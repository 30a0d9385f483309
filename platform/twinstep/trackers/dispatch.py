"""Feeds trackers from a thread of their own, so that none can slow or fail the training."""

import logging
import queue
import threading
from collections.abc import Mapping
from typing import Any, Literal

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.callbacks import Tracker
from twinstep.runs.folder import RunFolder

_SECONDS_TO_CLOSE = 60.0
_Method = Literal["open", "log", "picture", "text", "close"]


class Trackers:
    def __init__(self, config: Config, run: RunFolder, start: int) -> None:
        self._trackers: list[Tracker] = []
        if config.tracker.wandb:
            from twinstep.trackers.wandb import WandbTracker

            self._trackers.append(WandbTracker(config, run))
        if config.tracker.tensorboard:
            from twinstep.trackers.tensorboard import TensorBoardTracker

            self._trackers.append(TensorBoardTracker(run, start))
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if self._trackers:
            self._thread.start()
            self.send("open")

    def send(self, method: _Method, *arguments: Any) -> None:
        if self._trackers:
            self._calls.put((method, arguments))

    def close(self, status: str, metrics: Mapping[str, float | None]) -> None:
        if self._trackers:
            self.send("close", status, metrics)
            self._thread.join(_SECONDS_TO_CLOSE)

    def _serve(self) -> None:
        method = ""
        while method != "close" and self._trackers:
            method, arguments = self._calls.get()
            for tracker in list(self._trackers):
                try:
                    getattr(tracker, method)(*arguments)
                except Exception as error:
                    logging.getLogger("twinstep").exception("A tracker failed.")
                    terminal.warn(f"{type(tracker).__name__} failed, and is now off: {error}")
                    self._trackers.remove(tracker)
