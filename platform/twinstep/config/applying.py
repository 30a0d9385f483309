"""Applies the override of a value to a composed config."""

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from twinstep.config.hydra_internals import delete_key
from twinstep.errors import UsageError, suggest

_HYDRA_KEYS = ("hydra.launcher.", "hydra.sweeper.", "hydra.help.", "hydra.mode", "hydra.searchpath")
_NAMED_ENTRIES = ("schedule.phases", "optimizer.updates", "optimizer.groups", "needs")


def apply_override(composed: DictConfig, override: Override) -> None:
    key = override.key_or_group
    if override.is_hydra_override() and not key.startswith(_HYDRA_KEYS):
        raise UsageError(
            f"{key} has no effect, because Twinstep manages folders and logs itself. "
            "See run.root and run.dir."
        )
    if key == "hydra":
        raise UsageError(
            "hydra cannot be set as a whole. Set one key, such as hydra.launcher.jobs."
        )
    try:
        _change(composed, override)
    except OmegaConfBaseException:
        raise
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        # OmegaConf reports in these ways a key that goes through a list or a single value.
        raise UsageError(f"{override.input_line} does not fit the config: {error}") from None


def _change(composed: DictConfig, override: Override) -> None:
    key = override.key_or_group
    if override.is_delete():
        delete_key(composed, override)
        return
    adding = override.is_add() or override.is_force_add()
    for parent in _NAMED_ENTRIES:
        name = key.removeprefix(f"{parent}.").partition(".")[0]
        if adding or not key.startswith(f"{parent}."):
            continue
        if name not in (known := OmegaConf.select(composed, parent) or {}):
            hint = suggest(name, map(str, known), f"{parent}.")
            raise UsageError(f"{parent}.{name} does not exist. {hint} To add it, write +{key}=…")
    OmegaConf.update(composed, key, override.value(), merge=True, force_add=True)
