"""Resolves interpolations, and watches over the sections that exist only to be referred to."""

import copy
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from twinstep.config.mappings import escaped
from twinstep.config.overrides import destination
from twinstep.config.serialization import flatten
from twinstep.errors import UsageError, suggest

FREE = ("paths", "vars")
"""Names the sections that take any keys. They are neither checked, stored nor hashed."""

_KNOWN_EARLY = ("runtime.cwd", "runtime.choices", "runtime.version", "job.config_name")

OmegaConf.register_new_resolver("ratio", lambda a, b: float(a) / float(b), replace=True)


def resolved(config: DictConfig, key: str) -> Any:
    # Hydra registers its own whenever it starts.
    OmegaConf.register_new_resolver("hydra", _hydra_value, replace=True)
    try:
        value = config[key]
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
        raise UsageError(f"{error.full_key or key}: {cause}") from None


def _hydra_value(key: str, *, _root_: DictConfig) -> Any:
    if HydraConfig.initialized():  # Twinstep is called from a Hydra application, which knows more.
        return OmegaConf.select(HydraConfig.get(), key)  # type: ignore[arg-type]
    if not key.startswith(_KNOWN_EARLY):
        raise UsageError(
            f"${{hydra:{key}}} has no value here, because Twinstep names a run's folder after its "
            "settings, and so no setting can depend on that folder or job. Give a path of your "
            f"own. These have values: {', '.join(_KNOWN_EARLY)}."
        )
    return OmegaConf.select(_root_, f"hydra.{key}")


def refuse_unused(
    config: DictConfig, overrides: Sequence[Override], users: Sequence[str], is_stored: bool
) -> None:
    """Refuses an override in a free section that none of the top-level keys `users` depends on."""
    for override in overrides:
        key = destination(override)
        if (
            key.partition(".")[0] not in FREE
            or override.is_delete()
            or _is_used(config, key, users)
        ):
            continue
        if is_stored:
            raise UsageError(
                f"{override.input_line} has no effect, because a stored config holds only the "
                "resolved values. Override the settings themselves, or repeat the run's command."
            )
        used = [each for each in _free_values(config) if _is_used(config, each, users)]
        raise UsageError(
            f"{override.input_line} has no effect, because no setting refers to ${{{key}}}. "
            f"{suggest(key, used) if used else ''}".strip()
        )


def keep_unresolvable(config: DictConfig, users: Sequence[str]) -> None:
    """Turns into text the free entries that nothing needs and that `--resolve` would fail at."""
    for key, text in _free_values(config).items():
        if isinstance(text, str) and _fails(config, key) and not _is_used(config, key, users):
            OmegaConf.update(config, key, escaped(text))


def _free_values(config: DictConfig) -> dict[str, Any]:
    present = [each for each in FREE if each in config and OmegaConf.is_config(config[each])]
    return flatten({each: OmegaConf.to_container(config[each]) for each in present})


def _fails(config: DictConfig, key: str) -> bool:
    try:
        OmegaConf.select(config, key)
    except OmegaConfBaseException:
        return True
    return False


def _is_used(config: DictConfig, key: str, users: Sequence[str]) -> bool:
    """Breaks an entry and sees whether a setting notices, which finds every kind of reference."""
    probe = copy.deepcopy(config)
    with open_dict(probe):
        OmegaConf.update(probe, key, "${broken_on_purpose}", merge=False, force_add=True)
    try:
        for user in users:
            resolved(probe, user)
    except UsageError:
        return True
    return False
