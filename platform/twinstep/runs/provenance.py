"""Records what an attempt ran: its commit, its source files and its packages' versions."""

import functools
import hashlib
import json
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from twinstep import terminal
from twinstep.errors import listing
from twinstep.host import files, packages
from twinstep.runs.folder import RunFolder
from twinstep.runs.state import RunState

_VERSIONED = "twinstep numpy grain jax flax optax orbax-checkpoint torch lightning".split()  # noqa: SIM905


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name in _VERSIONED:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


@functools.cache
def revision() -> str | None:
    """Returns the working directory's commit, with `-dirty` if it has uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def source_files() -> dict[str, Path]:
    """Returns Twinstep's and the user's imported files, by their path below the import root."""
    found = {}
    for name, module in list(sys.modules.items()):
        # In a sweep's copy, `__file__` names the original, and not the file that was run.
        file = getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None)
        if not isinstance(file, str) or not file.endswith(".py") or name.startswith("__"):
            continue
        path = Path(file)
        relative = name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
        wanted = packages.is_own(name) or not packages.is_library(path)
        if wanted and name != "platform" and file.endswith(relative) and path.is_file():
            found[relative] = path
    return found


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def store_source(run: RunFolder) -> str:
    """Writes the digest of each source file to `source/FINGERPRINT.json`."""
    digests = {name: _digest(path.read_bytes()) for name, path in sorted(source_files().items())}
    fingerprint = _digest(json.dumps(digests).encode())
    (run.path / "source").mkdir(exist_ok=True)
    files.write_json(run.path / "source" / f"{fingerprint}.json", digests)
    return fingerprint


def changed_source(run: RunFolder, state: RunState) -> list[str]:
    """Lists the last attempt's source files that an import would now find with other contents."""
    try:
        fingerprint = state.attempts[-1].source
        digests = json.loads((run.path / "source" / f"{fingerprint}.json").read_text())
    except (IndexError, OSError, ValueError):
        return []
    changed = []
    for name, digest in digests.items():
        candidates = (Path(root, name) for root in sys.path)
        path = next(filter(Path.is_file, candidates), None)
        if path and _digest(path.read_bytes()) != digest:
            changed.append(name)
    return changed


def warn_of_changed_source(run: RunFolder, state: RunState) -> list[str]:
    if changed := changed_source(run, state):
        terminal.warn(
            f"THE CODE HAS CHANGED since {run} last ran: {listing(changed, 20)}. "
            "For a result of the present code alone, add run.fresh=true."
        )
    return changed
