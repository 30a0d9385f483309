"""The JAX backend: jit with shardings, Flax NNX, Optax and Orbax."""
