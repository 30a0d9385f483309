"""Writes exports, which are safetensors and JSON, and the same from either backend."""

from pathlib import Path
from typing import Any

from twinstep.contracts.tensors import Tensors, require_written, strip_prefix
from twinstep.errors import UsageError
from twinstep.host import files, formats
from twinstep.model.tensor_files import open_safetensors, write_safetensors
from twinstep.runs.checkpoint_files import Checkpoint
from twinstep.terminal import pasteable

CARD, RAW, EMA = "model.json", "model.safetensors", "ema.safetensors"


def split_weights(state: Tensors) -> tuple[Tensors, Tensors | None]:
    """Returns the raw and the EMA weights. Statistics are not averaged, so both have the same."""
    raw, averaged = strip_prefix("model", state), strip_prefix("ema", state)
    return raw, raw | averaged if averaged else None


def export_checkpoint(checkpoint: Checkpoint, target: Path) -> None:
    manifest = checkpoint.manifest()
    card = {"step": manifest["step"], **manifest["card"]}
    write_export(target, card, *split_weights(checkpoint.state()))


def write_export(target: Path, card: dict[str, Any], raw: Tensors, ema: Tensors | None) -> None:
    foreign = {p.name for p in target.iterdir()} - {CARD, RAW, EMA} if target.is_dir() else set()
    if foreign or target.is_file():
        raise UsageError(
            f"{pasteable(target)} holds something other than an export, and is left as it is. "
            "Name a new or empty folder."
        )
    if not raw:
        raise UsageError(f"There are no weights to export to {pasteable(target)}.")
    partial = target.with_name(f".{target.name}.partial")
    files.remove(partial)
    partial.mkdir(parents=True)
    try:
        for name, tensors in ({RAW: raw, EMA: ema} if ema else {RAW: raw}).items():
            write_safetensors(partial / name, tensors)
            shapes = {key: each.shape for key, each in tensors.items()}
            require_written(open_safetensors(partial / name)[0], shapes)
        files.write_json(partial / CARD, {"format_version": formats.FORMAT_VERSION, **card})
        files.replace_folder(partial, target)
    finally:
        files.remove(partial)
