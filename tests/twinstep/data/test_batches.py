from dataclasses import dataclass, field

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from twinstep.data.batches import EvalBatches, Share, TrainBatches
from twinstep.data.prefetch import prefetched


@dataclass
class Counting:
    size: int
    reads: list = field(default_factory=list)

    def __len__(self):
        return self.size

    def read(self, indices, draws):
        self.reads.append(draws.step)
        return {"index": indices}


def noisy(batch, draws):
    return batch | {"noise": draws.normal("noise", 3)}


def global_batch(batches_of, number, ranks, microbatches=1):
    parts = [batches_of(Share(16, rank, ranks, microbatches))[number] for rank in range(ranks)]
    return {
        name: np.stack([part[name].reshape(microbatches, -1) for part in parts], 1).ravel().tolist()
        for name in parts[0]
    }


@given(
    st.integers(16, 300) | st.just(10**9), st.integers(0, 10**6), *[st.sampled_from([1, 2, 4])] * 2
)
def test_a_batch_does_not_depend_on_the_layout(size, step, ranks, microbatches):
    def batches(share):
        return TrainBatches(Counting(size), noisy, share, 7, 10**7)

    assert global_batch(batches, step, ranks, microbatches) == global_batch(batches, step, 1)


@given(st.integers(32, 300), st.integers(0, 2**32 - 1))
def test_an_epoch_repeats_no_example_and_the_next_has_another_order(size, seed):
    batches, steps = TrainBatches(Counting(size), noisy, Share(16), seed, 100), size // 16
    seen = [index for step in range(2 * steps) for index in batches[step]["index"]]
    first, second = seen[: 16 * steps], seen[16 * steps :]
    assert len(set(first)) == len(set(second)) == 16 * steps
    assert first != second


@given(st.integers(1, 120), st.integers(1, 120), st.sampled_from([1, 2, 4, 16]))
def test_evaluation_weighs_each_sampled_example_once(size, cap, ranks):
    def batches(share):
        return EvalBatches(Counting(size), noisy, share, 0, min(size, cap))

    parts = [global_batch(batches, number, ranks) for number in range(len(batches(Share(16))))]
    counted = [i for part in parts for i, w in zip(part["index"], part["weight"], strict=True) if w]
    assert len(counted) == len(set(counted)) == min(size, cap)


def test_reaching_step_one_million_reads_no_earlier_batch():
    source = Counting(1000)
    with prefetched(TrainBatches(source, noisy, Share(16), 0, 10**7), 10**6) as stream:
        next(stream)
    assert min(source.reads) == 10**6
    assert len(source.reads) < 10
