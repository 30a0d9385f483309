"""Holds every use of JAX's private API. `pyproject.toml` bounds the versions that have it."""

from jax._src import xla_bridge


def devices_are_chosen() -> bool:
    """Says whether JAX has started its backends. Any public way to ask would start them."""
    return bool(xla_bridge.backends_are_initialized())
