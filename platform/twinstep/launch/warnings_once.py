"""Shows each warning once in an attempt, whichever rank or loader worker gives it."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from twinstep.contracts.draws import stable_hash
from twinstep.host import packages

SHOWN = ".shown"
"""Names the folder in `logs/` through which the ranks share what they have shown."""

_OF_OUR_MAKING = re.compile(
    "torch.distributed is disabled"  # A single process saves with the distributed writer.
    "|The `srun` command is available"  # Twinstep starts the ranks, and not Fabric.
)


@contextlib.contextmanager
def shown_once(logs: Path, screen: TextIO) -> Iterator[None]:
    """Writes to `screen` all warnings, and what the user's own code logs as a warning or worse."""
    handler = _Handler(logs / SHOWN, screen)

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        text = warnings.formatwarning(message, category, filename, lineno)
        logging.getLogger("twinstep").warning(text.rstrip())
        if not _OF_OUR_MAKING.match(str(message)):
            handler.show(str(message), filename, lineno)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = show  # type: ignore[assignment]
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        yield


class _Handler(logging.Handler):
    def __init__(self, folder: Path, screen: TextIO) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._screen = folder, screen
        self._seen: set[int] = set()

    def emit(self, record: logging.LogRecord) -> None:
        path = Path(record.pathname)
        if not packages.is_library(path) and not path.is_relative_to(packages.CORE):
            self.show(record.getMessage(), record.pathname, record.lineno)

    def show(self, message: str, filename: str, line: int) -> None:
        # A message that only counts steps or quotes a value is still the same warning.
        if (key := stable_hash(filename, line, re.sub(r"[\d.]+", "", message))) in self._seen:
            return
        self._seen.add(key)
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / f"{key:x}").touch(exist_ok=False)
            ours = Path(filename).is_relative_to(packages.CORE)
            where = "" if ours else f" ({Path(filename).name}:{line})"
            print(f"Warning: {message.strip()}{where}", file=self._screen, flush=True)
