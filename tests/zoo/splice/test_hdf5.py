import pickle

import h5py
import numpy as np
import pytest

from twinstep import UsageError
from twinstep_zoo.splice import Hdf5Windows


def write(path, chunks, context=8):
    """Each window spells its chunk's number in unary, in both arrays."""
    with h5py.File(path, "w") as file:
        for j in range(chunks):
            x, y = (
                np.zeros((2 + j % 3, 20 + context, 4), np.int8),
                np.zeros((2 + j % 3, 20, 3), np.int8),
            )
            x[:, :j, 0] = y[:, :j, 1] = 1
            file[f"X{j}"], file[f"Y{j}"] = x, y[None]
    return str(path)


def chunks_of(source):
    batch = pickle.loads(pickle.dumps(source)).read(np.arange(len(source)))
    np.testing.assert_array_equal(batch["sequence"].sum((1, 2)), batch["labels"].sum((1, 2)))
    return batch["labels"].sum((1, 2)).tolist()


def test_whole_chunks_are_split_nine_to_one(tmp_path):
    files = {"file": write(tmp_path / "train.h5", 13), "test_file": write(tmp_path / "test.h5", 2)}
    data = Hdf5Windows(**files).open()
    train, validation = chunks_of(data.train), chunks_of(data.val)
    assert (len({*train}), len({*validation})) == (11, 2)
    assert sorted(train + validation) == [j for j in range(13) for _ in range(2 + j % 3)]
    assert data.facts == {"window": 20, "max_context": 8}
    assert chunks_of(Hdf5Windows(**files, split_seed=1).open().val) != validation
    tested = Hdf5Windows(**files, evaluate="test").open()
    assert (chunks_of(tested.val), tested.fingerprint) == ([0, 0, 1, 1, 1], data.fingerprint)


@pytest.mark.parametrize(
    ("chunks", "context", "cause"),
    [(0, 8, "has no windows"), (1, 8, "none for training"), (2, -2, r"X0 and Y0 have shapes")],
)
def test_an_unusable_file_is_refused(chunks, context, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        Hdf5Windows(file=write(tmp_path / "train.h5", chunks, context)).open()
