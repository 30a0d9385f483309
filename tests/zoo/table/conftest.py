import numpy as np
import pytest

from twinstep_zoo.table import Table


@pytest.fixture
def opened(tmp_path):
    """Writes a table and opens it. Its target is `y` unless another is named."""

    def call(content, name="t.csv", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Table(**{"root": str(path), "target": "y", **settings}).open()

    return call


@pytest.fixture
def batch():
    return lambda source: source.read(np.arange(len(source)), None)
