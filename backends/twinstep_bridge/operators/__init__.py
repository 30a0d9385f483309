"""Lowers ATen's operators to JAX. Importing this package fills the table."""

from twinstep_bridge.operators import (  # noqa: F401
    activations,
    comparisons,
    complex_numbers,
    convolutions,
    creation,
    elementwise,
    embeddings,
    grid_sampling,
    indexing,
    linear_algebra,
    losses,
    norms,
    pooling,
    products,
    reductions,
    resampling,
    shapes,
    sorting,
    strides,
)
