"""Writes TensorBoard's event files, without torch or TensorFlow."""

import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

from twinstep.runs.folder import RunFolder


class TensorBoardTracker:
    def __init__(self, run: RunFolder, start: int) -> None:
        self._run, self._step = run, start

    def open(self) -> None:
        self._writer = EventFileWriter(str(self._run.path / "tensorboard"), flush_secs=10)
        # Tells TensorBoard to forget what a killed attempt logged beyond its last checkpoint.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(
            Event(wall_time=time.time(), step=self._step + 1, session_log=restart)
        )
        self._text("config", self._run.config_file.read_text("utf-8"))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._step = step
        self._write(*(Summary.Value(tag=name, simple_value=v) for name, v in metrics.items()))

    def picture(self, step: int, name: str, path: Path) -> None:
        self._step = step
        with Image.open(path) as opened:
            width, height = opened.size
        image = Summary.Image(height=height, width=width, encoded_image_string=path.read_bytes())
        self._write(Summary.Value(tag=name, image=image))

    def text(self, step: int, name: str, path: Path) -> None:
        self._step = step
        self._text(name, path.read_text("utf-8"))

    def close(self, status: str, metrics: Mapping[str, float | None]) -> None:
        lines = [f"status: {status}", *(f"{name}: {value}" for name, value in metrics.items())]
        self._text("result", "\n".join(lines))
        self._writer.close()

    def _text(self, tag: str, text: str) -> None:
        verbatim = make_tensor_proto(textwrap.indent(text, "    "))  # a block, not Markdown
        self._write(
            Summary.Value(tag=tag, tensor=verbatim, metadata=create_summary_metadata(tag, ""))
        )

    def _write(self, *values: Any) -> None:
        summary = Summary(value=values)
        self._writer.add_event(Event(wall_time=time.time(), step=self._step, summary=summary))
