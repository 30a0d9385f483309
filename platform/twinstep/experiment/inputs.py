"""Fingerprints the data and the weights that a run reads, and says which have changed since."""

import os
from pathlib import Path

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.config.serialization import flatten, location_keys, to_dict
from twinstep.contracts.data import Data
from twinstep.contracts.model import is_overridden
from twinstep.errors import UsageError, listing
from twinstep.experiment.needs import with_exports
from twinstep.experiment.stages import Experiment
from twinstep.host.opened_files import file_digest
from twinstep.runs.folder import RunFolder
from twinstep.runs.state import RunState
from twinstep.runs.weights import digest_of, open_weights

Fingerprints = dict[str, str]
"""Holds a fingerprint for each input, by a name that suits a message."""

_TRAINING_DATA = "the training data"


def describe(data: Data) -> str:
    amount = data.stream.description if data.stream else f"{len(data.train)} training examples"
    return f"{amount} with fingerprint {data.fingerprint}"


def of_data(data: Data) -> Fingerprints:
    return {_TRAINING_DATA: describe(data), **data.parts}


def of_weights(config: Config, under: tuple[str, ...] = ("init_from", "model.")) -> Fingerprints:
    """Fingerprints what `init_from` and the model's path settings name, as far as it is here."""
    settings = flatten(to_dict(config))
    keys = [key for key in sorted(location_keys(config)) if key.startswith(under)]
    paths = {key: Path(settings[key]) for key in keys if isinstance(settings.get(key), str)}
    # A plain module does not mark its paths.
    texts = {k: v for k, v in settings.items() if k.startswith("model.") and isinstance(v, str)}
    paths |= {key: Path(text) for key, text in texts.items() if os.path.isfile(text)}  # noqa: PTH113
    found = {f"what {key} names": _of_location(path) for key, path in paths.items()}
    return {name: each for name, each in found.items() if each}


def _of_location(path: Path) -> str | None:
    if path.is_file():
        return file_digest(path)
    try:
        tensors = open_weights(str(path)).raw
    except UsageError:
        return None
    return digest_of(tensors)


def changed(state: RunState, now: Fingerprints) -> list[str]:
    """Names the inputs that differ from the run's record. One that either lacks is passed over."""
    return [name for name, each in now.items() if state.inputs.get(name, each) != each]


class StaleResults:
    """Finds the inputs that have changed since runs ended. Each dataset is opened only once."""

    def __init__(self) -> None:
        self._data: dict[str, Fingerprints] = {}

    def warn(self, config: Config, run: RunFolder) -> None:
        state = run.state()
        config = with_exports(to_dict(config), only_existing=True)
        experiment = Experiment(config, format_version=state.format_version)
        if not state.inputs and state.data and not is_overridden(experiment.model, "prepare_data"):
            state.inputs = {_TRAINING_DATA: state.data}  # Format 1 has only this fingerprint.
        if (key := repr((config.dataset, experiment.data_seed))) not in self._data:
            self._data[key] = self._opened(experiment)
        if names := changed(state, self._data[key] | of_weights(experiment.config)):
            terminal.warn(
                f"THE INPUTS HAVE CHANGED since {run} was trained: {listing(names)}. Its result "
                "is that of the old ones. To train on the present ones, add run.fresh=true."
            )

    def _opened(self, experiment: Experiment) -> Fingerprints:
        try:
            return of_data(experiment.raw_data)
        except (Exception, SystemExit) as error:  # The data may be gone, and the result stands.
            terminal.warn(f"The data cannot be compared with what the run was trained on: {error}")
            return {}
