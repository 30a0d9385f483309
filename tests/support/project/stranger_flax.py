import jax
import jax.numpy as jnp
from flax import nnx


class Net(nnx.Module):
    def __init__(self, features, rngs, scalar=False, forgetful=False):
        self.projection = nnx.Variable(jax.random.normal(rngs(), (features, 8)))
        self.offset = nnx.data(jax.random.normal(rngs(), (8,)))
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))
        self.head = nnx.Linear(8, 1, rngs=rngs)
        self.scalar, self.forgetful = scalar, forgetful

    def guess(self, x):
        return self.head(x @ self.projection[...] + self.offset)[:, 0]

    def __call__(self, batch, knobs):
        self.calls[...] += 1
        if self.forgetful:
            self.offset = self.offset + 1
        errors = jnp.square(self.guess(batch["x"]) - batch["y"])
        return {"loss": errors.mean() if self.scalar else errors, "by_example": errors}
