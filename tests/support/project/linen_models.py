"""Flax Linen modules, in the styles that people write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Compact(nn.Module):
    """Takes the mode as an argument, and no knobs."""

    features: int
    rate: float = 0.0

    @nn.compact
    def __call__(self, batch, train: bool):
        x = nn.Dense(2 * self.features, use_bias=False)(batch["x"])
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name=None)(x)
        x = nn.Dropout(self.rate, deterministic=not train)(nn.tanh(x))
        calls = self.variable("counters", "calls", jnp.zeros, ())
        if train and not self.is_initializing():
            calls.value += 1
        self.sow("intermediates", "hidden", x)
        self.sow("losses", "size", jnp.square(x).mean())
        return {"loss": jnp.square(nn.Dense(1)(x)[:, 0] - batch["y"])}


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        noise = jax.random.normal(self.make_rng("noise"), ())
        return nn.Dense(4)(x), noise


class WithSetup(nn.Module):
    """Takes the mode as a field, and has a random stream of its own inside a scan."""

    deterministic: bool
    knobs = {"gain": 2.0}  # noqa: RUF012

    def setup(self):
        split = {"params": True, "noise": True}
        self.layers = nn.scan(Noisy, variable_axes={"params": 0}, split_rngs=split, length=2)()
        self.dropout = nn.Dropout(0.5, deterministic=self.deterministic)
        self.norm = nn.BatchNorm(axis_name="batch")
        kernel_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        self.head = nn.remat(nn.Dense)(1, kernel_init=kernel_init)

    def __call__(self, batch, knobs):
        x, noise = self.layers(batch["x"], None)
        x = self.norm(x, use_running_average=self.deterministic)
        y = self.head(kept := self.dropout(x))
        return {
            "loss": jnp.square(y[:, 0] - batch["y"]),
            "gain": knobs["gain"],
            "noise": noise[0],
            "gap": abs(noise[0] - noise[1]),
            "dropped": (kept == 0).mean(1),
        }


class OwnMode(nn.Module):
    @nn.compact
    def __call__(self, batch, testing=False):
        return {"loss": nn.Dropout(0.5)(nn.Dense(1)(batch["x"]), deterministic=testing)[:, 0]}


class Cnn(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, is_training=False):
        x = nn.BatchNorm(not is_training, momentum=0.8)(nn.Conv(8, (3, 3), 2)(x))
        x = nn.Dropout(0.1)(nn.relu(x), not is_training)
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))
