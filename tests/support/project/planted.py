"""The toy model, with a porter's mistake in its torch twin."""

from dataclasses import dataclass

import numpy as np
from toy import Toy


@dataclass(frozen=True, kw_only=True)
class Planted(Toy):
    mistake: str

    def torch(self, facts):
        import torch
        from torch.nn import functional as F

        net = super().torch(facts)
        block = net.blocks[1]
        if self.mistake == "epsilon":
            block.norm.eps = 1e-5
        if self.mistake == "buried epsilon":
            norm = block.norm
            norm.forward = lambda x: F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, 1e-3)
        if self.mistake == "activation":
            block.forward = lambda x: x + block.down(torch.sigmoid(block.up(block.norm(x))))
        if self.mistake == "detach":
            block.forward = lambda x: x + block.down(torch.tanh(block.up(block.norm(x)).detach()))
        if self.mistake == "loss":
            net.register_forward_pre_hook(
                lambda _, given: ({**given[0], "y": -given[0]["y"]}, given[1])
            )
        if self.mistake == "shape":
            block.up.bias = None
        return net


@dataclass(frozen=True, kw_only=True)
class Subtle(Toy):
    """The toy with parts that are easy to overlook, and a mistake in one of them in torch.

    `faint` has a tiny gradient, `rare` serves one example, and `late` starts with the last phase.
    The gradient of `shift` is all rounding, and only an evaluator calls `describe`.
    """

    mistake: str = ""
    rare_example: int = 0

    def prepare(self, batch, draws, mode):
        rows = len(batch["x"])
        return super().prepare(batch, draws, mode) | {
            "rare": (batch["index"] == self.rare_example).astype(np.float32),
            "odd": np.full(rows, mode == "train" and draws.step == 19, np.float32),
            "variant": np.full(rows, mode == "all", np.float32),
        }

    def evaluators(self):
        return [lambda evaluation: {"size": next(evaluation.outputs("describe"))["size"].mean()}]

    def flax(self, facts, rngs):
        import jax
        import jax.numpy as jnp
        from flax import nnx
        from toy_flax import Net

        class Extended(Net):
            def __init__(self, settings, rngs):
                super().__init__(settings, rngs)
                for name in ("faint", "rare", "late", "shift"):
                    setattr(self, name, nnx.Param(jnp.ones(1)))

            def __call__(self, batch, knobs):
                outputs = super().__call__(batch, knobs)
                guess, loss = outputs["guess"].value, outputs["loss"]
                size = jnp.square(guess).mean(1)
                share = 1e-8 * self.faint[...] + 1e-2 * batch["rare"] * self.rare[...]
                share += 1e-6 * (knobs["contrast"] > 0.2) * self.late[...]
                extra = share * size - jax.nn.log_softmax(guess + self.shift[...])[:, 0]
                return outputs | {"loss": loss._replace(total=loss.total + extra), "size": size}

            def describe(self, batch, knobs):
                return {"size": jnp.abs(self.guess(batch, knobs)["guess"]).mean(1)}

        return Extended(self, rngs)

    def torch(self, facts):
        import torch
        from toy_torch import Net

        mistake = self.mistake

        class Extended(Net):
            def __init__(self, settings):
                super().__init__(settings)
                for name in ("faint", "rare", "late", "shift"):
                    setattr(self, name, torch.nn.Parameter(torch.ones(1)))

            def forward(self, batch, knobs):
                outputs = super().forward(batch, knobs)
                guess, loss = outputs["guess"].value, outputs["loss"]
                size = guess.square().mean(1)
                faint, rare, late = (
                    getattr(self, name).detach() if name == mistake else getattr(self, name)
                    for name in ("faint", "rare", "late")
                )
                share = 1e-8 * faint + 1e-2 * batch["rare"] * rare
                share = share + 1e-6 * (knobs["contrast"] > 0.2) * late
                extra = share * size - (guess + self.shift).log_softmax(1)[:, 0]
                if mistake in ("odd", "variant"):
                    extra = extra * (1 + 1e-3 * batch[mistake])
                if mistake == "metric":
                    size = guess.square().sum(1)
                return outputs | {"loss": loss._replace(total=loss.total + extra), "size": size}

            def describe(self, batch, knobs):
                guess = self.guess(batch, knobs)["guess"]
                return {"size": (guess if mistake == "method" else guess.abs()).mean(1)}

        net = Extended(self)
        block = net.blocks[1]
        if mistake == "evaluation":
            block.up.register_forward_hook(lambda up, _, y: y if up.training else 0.99 * y)
        if mistake == "momentum":
            block.norm.momentum = 0.98995
        if mistake == "dropout":
            block.dropout.p = 0.5
        return net


@dataclass(frozen=True, kw_only=True)
class Branching(Toy):
    """Its torch twin looks at a value, and its pretrained part is nowhere to be had."""

    fixed = ("critic",)

    def fixed_weights(self):
        raise AssertionError("downloaded")

    def torch(self, facts):
        net = super().torch(facts)
        net.stem.register_forward_hook(lambda _, x, y: y if y.sum() > 0 else -y)
        return net


@dataclass(frozen=True, kw_only=True)
class Growing(Toy):
    """Each batch has a new shape."""

    def prepare(self, batch, draws, mode):
        padding = np.zeros((len(batch["x"]), draws.step + 1))
        return super().prepare(batch, draws, mode) | {"padding": padding}
