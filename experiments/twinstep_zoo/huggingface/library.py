"""Imports transformers when it is first needed, and words its failures."""

import contextlib
from collections.abc import Iterator
from typing import Any

from twinstep import UsageError
from twinstep.errors import import_extra


def transformers() -> Any:
    library = import_extra("transformers", "transformers")
    library.logging.disable_progress_bar()
    return library


@contextlib.contextmanager
def refused_as(subject: str) -> Iterator[None]:
    """Reports whatever transformers raises as bad input, after `subject`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each architecture and file format raises errors of its own.
        cause = " ".join(str(error).split())
        raise UsageError(f"{subject}: {cause[:400] or type(error).__name__}") from None
