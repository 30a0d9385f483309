"""A run's state is typed, and only the lifecycle changes its status."""

import json

import pydantic
import pytest

from commands import PROJECT, Run
from twinstep.config.composer import Composer
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder


@pytest.fixture
def run(tmp_path):
    folder = RunFolder(tmp_path)
    lifecycle.queue(Composer([str(PROJECT)]).config(["+experiment=toy"]), folder, "twinstep")
    return folder


def test_the_status_cannot_be_assigned(run):
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        run.state().status = "finished"


def test_a_change_of_status_is_written_with_what_came_with_it(run):
    assert Run(run.path).summary["status"] == "queued"
    with lifecycle.ending(run, "stopped") as state:
        state.step = 7
        assert Run(run.path).summary["status"] == "queued"
    assert (run.state().status, run.state().step) == ("stopped", 7)


def test_keys_that_a_script_added_survive_a_change_of_status(run):
    run.summary_file.write_text(json.dumps(Run(run.path).summary | {"note": {"mine": 1}}))
    lifecycle.fail(run, "It broke.")
    summary = Run(run.path).summary
    assert (summary["status"], summary["error"]) == ("failed", "It broke.")
    assert summary["note"] == {"mine": 1}
