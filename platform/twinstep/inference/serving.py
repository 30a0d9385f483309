"""Runs a request on as many ranks as its backend needs, in a scratch folder of their own."""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from twinstep.config.checks import check_eval_batches
from twinstep.config.schema import Config
from twinstep.config.writing import plain
from twinstep.errors import UsageError
from twinstep.inference.loaded import load
from twinstep.inference.request import Request
from twinstep.inference.scoring import score
from twinstep.launch import world as worlds
from twinstep.launch.attempt import leave
from twinstep.launch.failures import Failure
from twinstep.launch.rank import run_rank
from twinstep.launch.signals import Signals
from twinstep.launch.supervisor import supervise
from twinstep.launch.world import World
from twinstep.runs import files
from twinstep.runs.folder import RunFolder
from twinstep.training.backend import Backend

_REQUEST = "request.json"


def submit(config: Config, request: Request) -> int:
    """Returns the exit status."""
    if place := worlds.detect():
        config = replace(config, backend=worlds.fitted(config.backend, place))
        for member in request.members:
            member["config"]["backend"] |= plain(config.backend)
    else:
        worlds.check_one_machine(config.backend)
    check_eval_batches(config)
    with tempfile.TemporaryDirectory(prefix="twinstep-") as scratch:
        folder, ranks = RunFolder(Path(scratch)), config.backend.processes_per_node
        folder.store_config(plain(config))
        files.write_json(folder.path / _REQUEST, asdict(request))
        # Nothing needs saving, so signals keep their ordinary meaning.
        if ranks > 1 and not place:
            outcome = supervise(folder, ranks, Signals(), work="serve")
        else:
            outcome = run_rank(folder, place or World(), Signals(), work="serve")
    if isinstance(outcome, Failure):
        outcome.show()
        outcome = outcome.status
    return leave(outcome) if place else outcome


def serve(
    config: Config, folder: RunFolder, world: World, backend: Backend, signals: Signals
) -> bool:
    request = Request(**json.loads((folder.path / _REQUEST).read_text("utf-8")))
    output = Path(request.output) if request.output else None
    try:
        if request.inputs and output:
            loaded = load(request.members[0], backend, world, only=request.weights)
            output.parent.mkdir(parents=True, exist_ok=True)
            loaded.definition.predict(loaded, request.inputs, output)
        else:
            score([load(each, backend, world) for each in request.members], output, lambda: False)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}.") from None
    return True
