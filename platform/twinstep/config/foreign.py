"""Says what to write in place of the keys that a Lightning project's configs have and ours lack."""

from collections.abc import Mapping
from typing import Any

from twinstep.config.components import is_node
from twinstep.config.kinds import derives_from
from twinstep.config.locating import locate
from twinstep.errors import UsageError

_PAGE = "docs/lightning.md maps Lightning's settings to Twinstep's."
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_DATA = (
    "Name it `dataset`. In `defaults`, write `/{0}@dataset: NAME`, and choose with {0}@dataset=."
)
_INSTEAD = {
    "trainer": "Use schedule.steps=10epochs, optimizer.clip and the keys under backend.",
    "logger": "Use tracker=wandb or tracker=tensorboard. Metrics always go to the run's folder.",
    "data": _DATA.format("data"),
    "datamodule": _DATA.format("datamodule"),
    "ckpt_path": "Repeat a command to continue its run, or take weights with init_from=FILE.ckpt.",
    "extras": "Remove it. `--cfg job` prints the config.",
    "task_name": "Use run.experiment, which names the folder under run.root.",
    "tags": "Use tracker.tags, with tracker=wandb.",
    "train": "Remove it. `twinstep eval RUN` evaluates without training.",
    "test": "Remove it. `twinstep eval RUN --split test` tests a finished run.",
    "optimized_metric": "Use hydra.sweeper.metric, with hydra/sweeper=optuna.",
}


def advice_on(key: str) -> str:
    """Says what replaces a top-level key or group. It is empty for one that is not known."""
    return f"{_INSTEAD[key]} {_PAGE}" if key in _INSTEAD else ""


def refuse_foreign(values: Mapping[str, Any]) -> None:
    """Names all such keys at once, since a project's own primary config has many."""
    found = {key: _INSTEAD[key] for key in values if key in _INSTEAD}
    callbacks = values.get("callbacks")
    for name, node in callbacks.items() if isinstance(callbacks, Mapping) else ():
        if is_node(node) and _is_lightnings_callback(str(node["_target_"])):
            found[f"callbacks.{name}"] = (
                "Remove it: Lightning's callbacks are not run. See the keys under checkpoint, "
                "early_stop, eval and log."
            )
    if is_node(values.get("optimizer")):
        found["optimizer._target_"] = (
            "Use optimizer.name=torch.optim.NAME, or put the node under the model that takes it."
        )
    if found:
        lines = [f"  {key} is not a setting. {advice}" for key, advice in found.items()]
        raise UsageError("\n".join(["This config has keys of a Lightning project:", *lines, _PAGE]))


def _is_lightnings_callback(target: str) -> bool:
    if target.startswith(_LIGHTNING):
        return True
    bases = (f"{package}callbacks.callback.Callback" for package in _LIGHTNING)
    return "${" not in target and derives_from(locate(target), *bases)
