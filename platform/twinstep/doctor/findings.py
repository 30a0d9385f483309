"""Describes the outcome of a check, and what the checks are given."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from twinstep import terminal
from twinstep.config.schema import CheckpointConfig, RunConfig, TrackerConfig
from twinstep.contracts.backend_config import BackendConfig
from twinstep.errors import RunError, UsageError

Status = Literal["ok", "skip", "warn", "FAIL"]
_STYLES = {"ok": None, "skip": "dim", "warn": "yellow", "FAIL": "red"}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Holds the groups of a config that need no experiment."""

    backend: BackendConfig = field(default_factory=BackendConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    run: RunConfig = field(default_factory=RunConfig)


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    text: str


@contextlib.contextmanager
def noting_failure(check: str, findings: list[Finding], way_out: str = "") -> Iterator[None]:
    """Turns an error into a finding. Twinstep's own errors bring their way out along."""
    try:
        yield
    except (UsageError, RunError) as error:
        findings.append(Finding(check, "FAIL", str(error)))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        findings.append(Finding(check, "FAIL", f"{cause.rstrip('.')}. {way_out}".strip()))


def failed(findings: Iterable[Finding]) -> bool:
    return any(each.status == "FAIL" for each in findings)


def show(findings: Iterable[Finding]) -> None:
    """Prints a line for each check, or one for each different way in which ranks failed it."""
    by_check: dict[str, list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        by_check.setdefault(finding.check, []).append(finding)
    for group in by_check.values():
        worst = max((each.status for each in group), key=list(_STYLES).index)
        for each in (each for each in group if each.status == worst):
            text = " ".join(each.text.split())
            terminal.say(f"{each.status:5} {each.check:14} {text}", _STYLES[each.status])
