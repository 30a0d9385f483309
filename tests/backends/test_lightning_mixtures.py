"""An ordinary `LightningModule` trains on a mixture, which has no epochs."""

import pytest

from commands import BACKENDS, train
from with_trainer import PROJECTS

pytestmark = pytest.mark.system

MIXTURE = (
    f"--config-dir={PROJECTS}",
    "dataset=mixture",
    "dataset.sources.a={_target_:mixing.numbered,first:0}",
    "dataset.sources.b={_target_:mixing.numbered,first:20}",
    "schedule.steps=6",
    "schedule.batch_size=4",
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_scheduler_that_would_never_step_is_refused(backend, twinstep):
    output = twinstep(*MIXTURE, "model._target_=mixing.ByEpoch", f"backend={backend}", expect=2)
    assert "StepLR has the interval 'epoch'" in output and "'interval': 'step'" in output


def test_each_validation_epoch_sees_an_example_once(tmp_path):
    run = train(tmp_path / "run", *MIXTURE, "model._target_=habits.Small", "eval.every=3")
    for prefix, size in {"eval": 12, "eval_a": 6, "eval_b": 6}.items():
        for key in ("count", "distinct", "examples"):
            assert run.curve(f"{prefix}/{key}").tolist() == [size] * 2
