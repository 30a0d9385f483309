"""Lowers ATen's operators to JAX. Importing this package fills the table."""

from twinstep_bridge.operators import first  # noqa: F401

# isort: split
from twinstep_bridge.operators import (  # noqa: F401
    activations,
    convolutions,
    embeddings,
    losses,
    pooling,
    products,
    resampling,
)
