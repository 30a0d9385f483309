import jax
import jax.numpy as jnp
from flax import nnx
from toy import FEATURES, TARGETS

from twinstep import Carry, Ratio
from twinstep_jax.collectives import all_gather
from twinstep_jax.layers import BatchNorm


class Block(nnx.Module):
    def __init__(self, settings, rngs):
        width = settings.width
        self.norm = BatchNorm(width) if settings.across_batch else nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, settings.hidden, rngs=rngs)
        self.dropout = nnx.Dropout(settings.dropout, rngs=rngs)
        self.down = nnx.Linear(settings.hidden, width, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.dropout(jnp.tanh(self.up(self.norm(x)))))


class Net(nnx.Module):
    def __init__(self, settings, rngs):
        self.across_batch = settings.across_batch
        self.stem = nnx.Linear(FEATURES, settings.width, rngs=rngs)
        self.blocks = nnx.List([Block(settings, rngs) for _ in range(settings.depth)])
        self.head = nnx.Linear(settings.width, TARGETS, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(1))
        self.critic = nnx.Sequential(
            nnx.Linear(TARGETS, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 1, rngs=rngs)
        )

    def guess(self, batch, knobs):
        x = self.stem(batch["x"])
        for block in self.blocks:
            x = block(x)
        return {"guess": self.gain[...] * self.head(x), "index": batch["index"]}

    def __call__(self, batch, knobs):
        guess = self.guess(batch, knobs)["guess"]
        errors = jnp.square(guess - batch["y"])
        if "critic" in knobs.active:
            errors -= 0.1 * self.critic(guess)
        if self.across_batch:
            scores = guess @ all_gather(guess).T
            errors += knobs["contrast"] * jax.nn.logsumexp(scores, axis=1, keepdims=True)
        loss = Ratio((errors * batch["known"]).sum(1), batch["known"].sum(1))
        return {"loss": loss, "index": batch["index"], "guess": Carry(guess)}

    def criticise(self, batch, knobs):
        real, fake = self.critic(batch["y"])[:, 0], self.critic(batch["guess"])[:, 0]
        return {"loss": jax.nn.softplus(-real) + jax.nn.softplus(fake)}
