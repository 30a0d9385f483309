"""Finds a pretrained model's files, in a folder or on the hub, without importing a framework."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.errors import import_extra
from twinstep.weights import HUB

CONFIG = "config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes")
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


@functools.cache
def located(name: str, key: str, files: Sequence[str] = _SMALL_FILES) -> Path:
    """Returns a folder with `files`, by default the configuration and the tokenizer or processor.

    `name` is a folder, or a hub name with an optional `@revision`. Errors name the setting `key`.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not (parts := _HUB_NAME.fullmatch(name.removeprefix(HUB))) or folder.is_file():
        raise UsageError(f"{key}={name} is neither a folder nor a hub's owner/name.")
    hub = import_extra("huggingface_hub", "transformers")
    with _explained(f"{key}={name}"), _progress(shown=files is not _SMALL_FILES):
        return Path(
            hub.snapshot_download(
                parts["repository"],
                revision=parts["revision"],
                allow_patterns=list(files),
                ignore_patterns=["*/*"],
            )
        )


def pinned(name: str, key: str) -> str:
    """Returns a name that means the same files later and elsewhere, as far as one can."""
    folder = located(name, key)
    if Path(name).expanduser().is_dir():
        return str(folder.absolute())
    return f"{name.partition('@')[0]}@{folder.name}"  # The hub's cache names folders by commit.


def settings_in(folder: Path) -> dict[str, Any]:
    """Returns the content of a model's `config.json`."""
    if not (folder / CONFIG).exists():
        is_adapter = (folder / "adapter_config.json").exists()
        kind = "a peft adapter. Merge it first" if is_adapter else "no model of transformers"
        advice = " For a run, use init_from, or export it with --format huggingface."
        is_ours = any((folder / each).exists() for each in ("model.json", "summary.json"))
        raise UsageError(f"{folder} has no {CONFIG}, so it is {kind}.{advice * is_ours}")
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{folder / CONFIG} cannot be read: {error}") from None


def context_of(settings: Mapping[str, Any]) -> int | None:
    """Returns how many tokens a model with these settings can read at once, if they say so."""
    settings = settings.get("text_config") or settings
    found = (settings.get(key) for key in _CONTEXT_KEYS)
    return next((each for each in found if isinstance(each, int) and each > 0), None)


def check_context(folder: Path, length: int, key: str) -> None:
    """Refuses a `length` that is past the context of the model in `folder`."""
    check_length(context_of(settings_in(folder)), length, key)


def check_length(context: int | None, length: int, key: str) -> None:
    if context and length > context:
        raise UsageError(
            f"{key}={length} is past the model's context of {context:,} tokens. "
            f"Use {key}={context} or less."
        )


@contextlib.contextmanager
def _progress(shown: bool) -> Iterator[None]:
    from huggingface_hub import utils

    hides = not shown and not utils.are_progress_bars_disabled()
    if hides:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            utils.enable_progress_bars()


@contextlib.contextmanager
def _explained(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UsageError(
            f"{subject} is gated. Accept its terms on the hub, and then run: hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"{subject}: the hub has no such revision of that model.") from None
    except Exception as error:  # The hub's errors share no base class.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise UsageError(
                f"{subject} is no folder, and the hub offers no such model. Check the spelling. "
                "For a private model, run: hf auth login"
            ) from None
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise UsageError(
            f"{subject} is not in the hub's cache here, and cannot be downloaded: {reason}. Run "
            "`twinstep prepare` with these settings where there is a network, or name a folder."
        ) from None
