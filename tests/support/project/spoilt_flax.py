"""The twin of `spoilt_torch`."""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    def __init__(self, fault, rngs):
        self.linear, self.fault = nnx.Linear(4, 4, rngs=rngs), fault

    def __call__(self, x, struck):
        h = self.linear(x)
        scores = h[:, :, None] * h[:, None, :] + jnp.triu(jnp.full((4, 4), -jnp.inf), 1)
        hidden = jnp.roll(jnp.eye(4, dtype=bool), 1, 1)
        if self.fault == "mask":
            hidden = hidden | struck[:, :, None]
        scores = jnp.where(hidden, -jnp.inf, scores)
        h = (jax.nn.softmax(scores) * h[:, None, :]).sum(-1)
        h = h + jnp.where(x > 0, jnp.log(x), 0)
        if self.fault == "log":
            h = jnp.log(h**2 + 1 - 1e3 * struck)
        if self.fault == "overflow":
            h = h + jnp.exp(h + 1e3 * struck)
        if self.fault == "backward":
            h = jnp.sqrt((h**2 + 1) * ~struck)
        return h


class Net(nnx.Module):
    def __init__(self, rngs, fault=None, at=50):
        self.blocks, self.at = nnx.List([Block(None, rngs), Block(fault, rngs)]), at

    def __call__(self, batch, knobs):
        struck = (batch["id"] == self.at)[:, None]
        h = sum(block(batch["x"], struck) for block in self.blocks)
        return {"loss": (h.mean(1) - batch["y"]) ** 2, "best": jnp.float32(jnp.inf)}
