"""Weights from someone's run, export or file. Reading them runs none of their code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.config.validation import is_url
from twinstep.contracts.tensors import Tensors
from twinstep.errors import UsageError, import_extra, listing
from twinstep.host import files, formats
from twinstep.model.tensor_files import open_safetensors
from twinstep.runs import exports
from twinstep.runs.checkpoints import MANIFEST, Checkpoint, FolderStore
from twinstep.runs.folder import RunFolder

HUB = "hf://"


@dataclass(frozen=True)
class Weights:
    path: Path
    card: dict[str, Any]
    raw: Tensors
    ema: Tensors | None

    @property
    def origin(self) -> str:
        return terminal.pasteable(self.path)

    def choose(self, kind: str, key: str) -> tuple[Tensors, str]:
        """The weights that `auto`, `raw` or `ema` means, and a phrase for them."""
        if kind == "ema" and not self.ema:
            raise UsageError(f"{key}=ema, but {self.origin} has no EMA. Use {key}=raw.")
        averaged = self.ema if kind != "raw" else None
        return averaged or self.raw, f"the {'EMA' if averaged else 'raw'} weights of {self.origin}"


def check_location(location: str, key: str) -> None:
    if is_url(location) and not location.startswith(HUB):
        raise UsageError(
            f"{key}={location}: the only URLs understood are {HUB}owner/repo[/folder]."
        )
    if not is_url(location) and not any(map(Path.exists, _with_replaced(Path(location)))):
        raise UsageError(f"{key}={location} does not exist.")


def open_weights(location: str, step: int | None = None, checked: bool = False) -> Weights:
    """`checked` spares the checksums of a checkpoint that was opened a moment ago."""
    wanted = exports.CARD, exports.RAW, exports.EMA
    path = download(location, wanted) if location.startswith(HUB) else Path(location)
    if (run := RunFolder(path)).exists() and (step or FolderStore(run).all()):
        return _from_checkpoint(readable_checkpoint(run, step))
    if step is not None:
        raise UsageError(f"{location} is not a run folder, so it has no step {step} to choose.")
    if (path / MANIFEST).is_file():
        if not checked and (damage := Checkpoint(path).damage()):
            raise UsageError(f"The checkpoint {location} is damaged: {damage}.")
        return _from_checkpoint(Checkpoint(path))
    for folder in (*_with_replaced(path), *_with_replaced(run.export)):
        if (folder / exports.RAW).is_file():
            return _from_export(folder)
    if path.is_file() and path.suffix == ".safetensors":
        return Weights(path.absolute(), {}, open_safetensors(path)[0], None)
    raise UsageError(
        f"{location} is neither an export, a run with a checkpoint, nor a .safetensors file. "
        "Pickled weights are never read, because they can run code."
    )


def readable_checkpoint(run: RunFolder, step: int | None = None) -> Checkpoint:
    """That of `step`, or else the newest that is whole."""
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


def _with_replaced(folder: Path) -> tuple[Path, Path]:
    return folder, files.replaced(folder.absolute())


def _from_checkpoint(checkpoint: Checkpoint) -> Weights:
    manifest = checkpoint.manifest()
    card = {"step": manifest["step"], **manifest["card"]}
    return Weights(checkpoint.path.absolute(), card, *exports.split_weights(checkpoint.state()))


def _from_export(folder: Path) -> Weights:
    try:
        has_card = (folder / exports.CARD).exists()
        card = formats.read_versioned(folder / exports.CARD) if has_card else {}
    except ValueError as error:
        raise UsageError(f"{folder / exports.CARD} is damaged: {error}") from None
    ema = open_safetensors(folder / exports.EMA)[0] if (folder / exports.EMA).exists() else None
    return Weights(folder.absolute(), card, open_safetensors(folder / exports.RAW)[0], ema)


def download(location: str, names: Sequence[str]) -> Path:
    """The folder that holds those of the named files that a hub location has."""
    parts = location.removeprefix(HUB).strip("/").split("/")
    if len(parts) < 2 or ".." in parts:
        raise UsageError(f"{location} should look like {HUB}owner/repo[/folder].")
    hub, inside = import_extra("huggingface_hub", "hub"), parts[2:]
    wanted = ["/".join([*inside, name]) for name in names]
    try:
        return Path(hub.snapshot_download("/".join(parts[:2]), allow_patterns=wanted), *inside)
    except Exception as error:  # the hub's errors share no base class across its versions
        raise UsageError(f"{location} cannot be downloaded: {error}") from None
