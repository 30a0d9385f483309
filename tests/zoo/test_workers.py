"""The published presets have loader workers, so each system's batches must survive the trip."""

import numpy as np
import pytest

from twinstep.config.composer import Composer
from twinstep.data.prefetch import prefetched
from twinstep.experiment.stages import Experiment


@pytest.mark.system
@pytest.mark.parametrize(
    "system", ["mae_resnet", "splice", "unitok", "infinity", "infinity_tokenizer", "merlot_reserve"]
)
def test_a_worker_makes_the_batch_that_the_rank_would(system):
    overrides = [f"+experiment={system}", "backend=lightning", "schedule.batch_size=2"]
    batches = Experiment(Composer().config(overrides)).train_batches()
    with prefetched(batches, workers=1) as stream:
        np.testing.assert_equal(next(stream), batches[0])
