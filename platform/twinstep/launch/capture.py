"""Sends the frameworks' chatter to a rank's log, and keeps the terminal for Twinstep and users."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinstep.launch.warnings_once import shown_once

_TALKATIVE = ("lightning", "lightning.fabric", "lightning.pytorch", "torch", "jax", "absl")


@contextlib.contextmanager
def captured(log: Path | None, visible: bool, errors: bool = True) -> Iterator[None]:
    """Redirects descriptors 1 and 2, to which native code writes, and logging to `log`.

    If `visible` is true, `print` still reaches the terminal. Warnings do so from every rank.
    Without `errors`, descriptor 2 is left alone.
    """
    if log:
        log.parent.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((log or Path(os.devnull)).open("a", 1, "utf-8", "replace"))
        redirects = [(1, contextlib.redirect_stdout), (2, contextlib.redirect_stderr)]
        for descriptor, redirect in redirects if errors else redirects[:1]:
            sys.stdout.flush()
            original = os.dup(descriptor)
            screen = io.BufferedWriter(_Screen(original, "w"))
            stream = stack.enter_context(
                io.TextIOWrapper(screen, errors="replace", line_buffering=True)
            )
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
            stack.enter_context(redirect(stream if visible else file))
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
        for logger in (logging.root, logging.getLogger("twinstep")):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        if log:
            stack.enter_context(shown_once(log.parent, stream))
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = _log_unraisable
        yield


@contextlib.contextmanager
def real_stdout() -> Iterator[None]:
    """Gives descriptor 1 back to the command within `captured`, and lets its failures be raised."""
    sys.stdout.flush()
    log = os.dup(1)
    os.dup2(sys.stdout.fileno(), 1)
    try:
        with open(1, "w", encoding="utf-8", closefd=False) as out, contextlib.redirect_stdout(out):
            yield
    finally:
        os.dup2(log, 1)
        os.close(log)


class _Screen(io.FileIO):
    """Drops what it cannot write, so that a closed pipe or terminal does not end the training."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _log_unraisable(event: Any) -> None:
    """Logs an unraisable error, as TensorStore's other writes give once one has failed."""
    logging.getLogger("unraisable").warning(event.err_msg or "", exc_info=event.exc_value)


def hush_frameworks() -> None:
    """Removes the log handlers that frameworks add on import, which would reach the terminal."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_TALKATIVE):
            logging.getLogger(name).handlers.clear()
            logging.getLogger(name).propagate = True
