"""Runs a request on as many ranks as its backend needs, in a scratch folder of their own."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from twinstep.config.schema import Config
from twinstep.config.serialization import to_dict
from twinstep.contracts.backend import Backend
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.errors import UsageError
from twinstep.experiment.checks import check_eval_batches
from twinstep.host import files
from twinstep.inference.predicting import predict
from twinstep.inference.request import Request
from twinstep.inference.scoring import score
from twinstep.inference.trained import Trained
from twinstep.launch import world as worlds
from twinstep.launch.failures import Failure
from twinstep.launch.process import exit_now
from twinstep.launch.rank import run_rank
from twinstep.launch.supervisor import run_on_ranks
from twinstep.runs.folder import RunFolder

_REQUEST = "request.json"


def submit(config: Config, request: Request) -> int:
    """Runs a request on its ranks, and returns the exit status."""
    if place := worlds.detect():
        config = replace(config, backend=worlds.fitted(config.backend, place))
        for member in request.members:
            member.config["backend"] |= to_dict(config.backend)
    else:
        worlds.check_one_machine(config.backend)
    check_eval_batches(config)
    with tempfile.TemporaryDirectory(prefix="twinstep-") as scratch:
        folder, ranks = RunFolder(Path(scratch)), config.backend.processes_per_node
        folder.store_config(to_dict(config))
        files.write_text(folder.path / _REQUEST, json.dumps(request.model_dump(), default=str))
        # Nothing needs saving, so signals keep their ordinary meaning.
        if place:
            outcome = run_rank(apply_weights, folder, place, Signals())
        else:
            outcome = run_on_ranks(apply_weights, folder, ranks, Signals())
    if isinstance(outcome, Failure):
        outcome.show()
        outcome = outcome.status
    return exit_now(outcome) if place else outcome


def apply_weights(
    config: Config, folder: RunFolder, world: World, backend: Backend, signals: Signals
) -> bool:
    """Evaluates or predicts on one rank. It is the `Task` of `eval` and `predict`."""
    request = Request(**json.loads((folder.path / _REQUEST).read_text("utf-8")))
    try:
        members = [Trained(each, world, backend) for each in request.members]
        if request.members[0].predicts and request.output:
            predict(members, request.inputs, request.output, request.weights)
        else:
            score([each.load_for_evaluation(request.weights) for each in members], request.output)
    except OSError as error:
        raise UsageError(
            f"{error.filename or request.output}: {error.strerror or error}."
        ) from None
    return True
