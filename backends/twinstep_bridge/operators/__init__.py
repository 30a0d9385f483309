"""Lowers ATen's operators to JAX. Importing this package fills the table."""

from twinstep_bridge.operators import first  # noqa: F401
