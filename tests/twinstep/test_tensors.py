import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from twinstep.model.tensor_files import open_safetensors

DTYPES = "bool", "uint8", "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"
kinds = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=3))


@given(st.lists(kinds, min_size=1, max_size=4), st.integers(0, 3), st.integers(0, 5))
def test_any_block_that_safetensors_wrote_is_read_back(tmp_path_factory, kinds, start, stop):
    rng, path = np.random.default_rng(0), tmp_path_factory.getbasetemp() / "any.safetensors"
    arrays = {str(n): np.array(rng.integers(0, 9, s)).astype(t) for n, (t, s) in enumerate(kinds)}
    save_file(arrays, path)
    for name, tensor in open_safetensors(path)[0].items():
        index = (slice(start, stop),) * arrays[name].ndim
        found, expected = tensor.read(index), arrays[name][index]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes() and found.flags.writeable
