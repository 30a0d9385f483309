"""Opens the text files that `predict` writes, so that a failure leaves none half written."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from twinstep import UsageError, files, terminal
from twinstep.errors import import_extra
from twinstep_zoo.splice.data.text import STREAM


@contextlib.contextmanager
def writing(output: Path) -> Iterator[TextIO]:
    """Gives a file that becomes `output` once it is whole. `.gz` and `.bgz` are in bgzip."""
    if output == STREAM:
        yield sys.stdout
        sys.stdout.flush()
        return
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file to write.")
    with contextlib.ExitStack() as stack:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(files.replacing(output))
            partial.touch()  # htslib crashes on a path that it cannot open.
        except OSError as error:
            raise UsageError(
                f"{output} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        packs = output.suffix.lower() in (".gz", ".bgz")
        raw: Any = _bgzip(partial) if packs else partial.open("wb")
        yield stack.enter_context(io.TextIOWrapper(raw, "utf-8", newline=""))


def _bgzip(path: Path) -> Any:
    return import_extra("pysam", "genome").BGZFile(str(path), "wb")


def named(output: Path) -> str:
    return "the standard output" if output == STREAM else terminal.pasteable(output)
