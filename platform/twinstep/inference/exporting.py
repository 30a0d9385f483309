"""Writes trained weights in another library's format, for `export --format`."""

from pathlib import Path

from twinstep import terminal
from twinstep.contracts.backend import backend_module
from twinstep.contracts.data import Facts
from twinstep.contracts.tensors import Tensors
from twinstep.errors import UsageError, listing
from twinstep.host import files
from twinstep.inference.trained import Trained

_OF_TRANSFORMERS = ("huggingface", "peft")
"""Lists the formats that suit any torch model with one of transformers' inside it."""


def export_as(format: str, trained: Trained, kind: str, target: Path) -> str:
    """Writes the `auto`, `raw` or `ema` weights, and returns a phrase that describes them."""
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise UsageError(
            f"{terminal.pasteable(target)} is not empty, and is left as it is. Name a new folder."
        )
    model = trained.model
    offered = model.export_formats or _OF_TRANSFORMERS * ("lightning" in model.backends())
    if format not in offered:
        others = f"It has: {listing(offered)}." if offered else "Leave --format out."
        raise UsageError(f"{trained.config.model.target} has no format {format}. {others}")
    weights, described = trained.weights.choose(kind, "--weights")
    partial = target.with_name(f".{target.name}.partial")
    files.remove(partial)
    partial.mkdir(parents=True)
    try:
        if model.export_formats:
            model.export_as(format, weights, _facts_with_past(trained, weights), partial)
        else:
            save = backend_module("lightning", "pretrained").save_pretrained
            classes = list(map(str, trained.facts.get("class_names") or ()))
            save(trained.module(kind), partial, format == "peft", classes)
        files.replace_folder(partial, target)
    finally:
        files.remove(partial)
    return described


def _facts_with_past(trained: Trained, weights: Tensors) -> Facts:
    """Adds the fact `original` for a run's weights. Converted ones keep what their file said."""
    if "step" not in (card := trained.weights.card):
        return trained.facts
    decay = card.get("ema_decay") if weights is trained.weights.ema else None
    past = {"step": card["step"], "ema_decay": decay, "precision": card.get("precision")}
    return {**trained.facts, "original": past}
