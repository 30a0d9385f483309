"""Implements the JAX backend, on jit with shardings, Flax NNX, Optax and Orbax."""
