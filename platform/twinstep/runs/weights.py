"""Opens the weights of anyone's run, export or file, without running any code from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.config.buckets import in_bucket
from twinstep.config.validation import is_url
from twinstep.contracts.backend import backend_module
from twinstep.contracts.tensors import Tensors
from twinstep.data.in_memory import fingerprint
from twinstep.errors import UsageError, import_extra, listing
from twinstep.host import files, formats
from twinstep.model.tensor_files import open_safetensors
from twinstep.runs import exports, storage
from twinstep.runs.best import Step, find_best
from twinstep.runs.checkpoint_files import MANIFEST, BucketCheckpoint, Checkpoint
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder

HUB = "hf://"
"""Begins a location on the Hugging Face Hub, as in `hf://owner/repo[/folder]`."""
_VALUES_PER_AXIS = 16
_PICKLES = (".ckpt", ".pt", ".pth", ".pth.tar", ".bin")


@dataclass(frozen=True)
class Weights:
    """Holds the weights that `open_weights` has found. Their values are read on demand."""

    path: Path
    """Holds the path of the checkpoint, the export or the file."""
    card: dict[str, Any]
    """Describes the model, as an export's `model.json` does. It is empty for a bare file."""
    raw: Tensors
    """Holds the weights as the optimizer left them, by canonical name."""
    ema: Tensors | None
    """Holds their moving average, or is None if none was kept."""
    url: str | None = None
    """Holds the URL of a checkpoint in a bucket. `path` is then its downloaded copy."""

    @property
    def origin(self) -> str:
        """Returns the path or the URL as text for a message."""
        return self.url or terminal.pasteable(self.path)

    @property
    def best_kind(self) -> str | None:
        """Returns `raw` or `ema` if these are a run's best weights, as that kind was measured."""
        return self.card.get("best", {}).get("weights")

    def choose(self, kind: str, key: str) -> tuple[Tensors, str]:
        """Returns the weights of one `kind`, and a phrase that describes them for a message.

        `kind` is `raw`, `ema`, or `auto`, which takes `best_kind` or else prefers the EMA. If `ema`
        is asked for and there is none, the `UsageError` names the setting `key`.
        """
        kind = (self.best_kind or kind) if kind == "auto" else kind
        if kind == "ema" and not self.ema:
            raise UsageError(f"{key}=ema, but {self.origin} has no EMA. Use {key}=raw.")
        averaged = self.ema if kind != "raw" else None
        return averaged or self.raw, f"the {'EMA' if averaged else 'raw'} weights of {self.origin}"


def digest_of(tensors: Tensors) -> str:
    """Fingerprints weights by a corner of each tensor, since all of them may be many gigabytes."""
    corners = (
        each.read([slice(_VALUES_PER_AXIS)] * len(each.shape)).astype(np.float32)
        for _, each in sorted(tensors.items())
    )
    return fingerprint(*corners)


def check_location(location: str, key: str) -> None:
    """Raises a `UsageError` that names `key`, unless `location` exists or is a known URL."""
    if is_url(location) and not location.startswith(HUB) and not in_bucket(location):
        raise UsageError(
            f"{key}={location}: the only URLs understood are {HUB}owner/repo[/folder], and a "
            "checkpoint's in s3:// or gs://."
        )
    if not is_url(location) and not any(map(Path.exists, _with_replaced(Path(location)))):
        raise UsageError(f"{key}={location} does not exist.")


def open_weights(location: str, step: Step = None, checked: bool = False) -> Weights:
    """Opens an export, a run, a checkpoint, a file of weights or `hf://owner/repo[/folder]`.

    A file is safetensors, or a `.ckpt`, `.pt` or `.pth`, of which only the tensors are read.
    A run gives its checkpoint at `step`, which may be `"best"`, or by default its newest undamaged
    one. `checked` skips the checksums of a checkpoint folder that was verified a moment ago. Raises
    `UsageError` if there are no readable weights. A checkpoint in a bucket is downloaded to the
    cache.
    """
    if step == "best":
        return _best_of(location)
    if isinstance(step, str):
        raise UsageError(f"step={step!r} should be a whole number, or 'best'.")
    if in_bucket(location) and step is None:
        return _from_bucket(location.rstrip("/"), checked)
    wanted = exports.CARD, exports.RAW, exports.EMA
    path = download(location, wanted) if location.startswith(HUB) else Path(location)
    if (run := RunFolder(path)).exists() and (step or FolderStore(run).all()):
        return _from_checkpoint(readable_checkpoint(run, step))
    if step is not None:
        raise UsageError(f"{location} is not a run folder, so it has no step {step} to choose.")
    if (path / MANIFEST).is_file():
        return _from_checkpoint(Checkpoint(path) if checked else _undamaged(Checkpoint(path)))
    for folder in (*_with_replaced(path), *_with_replaced(run.export)):
        if (folder / exports.RAW).is_file():
            return _from_export(folder)
    if path.is_file() and path.suffix == ".safetensors":
        return Weights(path.absolute(), {}, open_safetensors(path)[0], None)
    if path.is_file() and path.name.lower().endswith(_PICKLES):
        raw, ema = backend_module("lightning", "pickles").read_state_dicts(path)
        return Weights(path.absolute(), {}, raw, ema)
    if path.is_dir() and path.suffix == ".ckpt":
        raise UsageError(
            f"{location} is a sharded checkpoint. Make one file of it first: for FSDP, with "
            "python -m lightning.pytorch.utilities.consolidate_checkpoint."
        )
    raise UsageError(
        f"{location} is neither an export, a run with a checkpoint, nor a file that ends in "
        f"{listing(('.safetensors', *_PICKLES))}."
    )


def readable_checkpoint(run: RunFolder, step: int | None = None) -> Checkpoint:
    """Returns the checkpoint at `step`, or by default the newest that is undamaged."""
    found = FolderStore(run).all()
    if step is not None and step not in found:
        raise UsageError(
            f"{run} has no checkpoint at step {step}, only: {listing(found) or 'none'}."
        )
    for each in [step] if step else found:
        if not (damage := found[each].damage()):
            return found[each]
        terminal.warn(f"The checkpoint at step {each} of {run} is damaged: {damage}.")
    raise UsageError(f"{run} has no readable checkpoint.")


def _best_of(location: str) -> Weights:
    if not (run := RunFolder(Path(location))).exists():
        raise UsageError(f"{location} is not a run folder, so it has no best step to choose.")
    best = find_best(run)
    weights = _from_checkpoint(readable_checkpoint(run, best.step))
    kind = "EMA" if best.weights == "ema" else "raw"
    terminal.say(best.reason + f" It was measured on the {kind} weights." * bool(weights.ema))
    chosen = {"metric": best.metric, "value": best.value, "weights": best.weights}
    return replace(weights, card=weights.card | {"best": chosen})


def _with_replaced(folder: Path) -> tuple[Path, Path]:
    return folder, files.replaced(folder.absolute())


def _undamaged(checkpoint: Checkpoint) -> Checkpoint:
    if damage := checkpoint.damage():
        raise UsageError(
            f"The checkpoint {checkpoint.url or checkpoint.path} is damaged: {damage}."
        )
    return checkpoint


def _from_bucket(url: str, checked: bool) -> Weights:
    if not storage.exists(f"{url}/{MANIFEST}"):
        raise UsageError(
            f"{url} is not a checkpoint, since it has no {MANIFEST}. Name the run's folder, or a "
            "URL that ends in checkpoints/STEP."
        )
    checkpoint = BucketCheckpoint(url)
    return _from_checkpoint(checkpoint if checked else _undamaged(checkpoint))


def _from_checkpoint(checkpoint: Checkpoint) -> Weights:
    manifest = checkpoint.manifest()
    card = {"step": manifest["step"], **manifest["card"]}
    raw, ema = exports.split_weights(checkpoint.state())
    return Weights(checkpoint.path.absolute(), card, raw, ema, checkpoint.url)


def _from_export(folder: Path) -> Weights:
    try:
        has_card = (folder / exports.CARD).exists()
        card = formats.read_versioned(folder / exports.CARD) if has_card else {}
    except ValueError as error:
        raise UsageError(f"{folder / exports.CARD} is damaged: {error}") from None
    ema = open_safetensors(folder / exports.EMA)[0] if (folder / exports.EMA).exists() else None
    return Weights(folder.absolute(), card, open_safetensors(folder / exports.RAW)[0], ema)


def download(location: str, names: Sequence[str]) -> Path:
    """Downloads the files `names` from `hf://owner/repo[/folder]`, and returns their folder.

    A name may be a pattern, or empty for the location itself. Files that the location lacks are
    skipped. Raises `UsageError` if the download fails.
    """
    parts = location.removeprefix(HUB).strip("/").split("/")
    if len(parts) < 2 or ".." in parts:
        raise UsageError(f"{location} should look like {HUB}owner/repo[/folder].")
    hub, inside = import_extra("huggingface_hub", "hub"), parts[2:]
    wanted = ["/".join(filter(None, [*inside, name])) for name in names]
    try:
        return Path(hub.snapshot_download("/".join(parts[:2]), allow_patterns=wanted), *inside)
    except Exception as error:  # the hub's errors share no base class across its versions
        raise UsageError(f"{location} cannot be downloaded: {error}") from None
