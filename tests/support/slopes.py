"""A model whose gradients are its batch, for testing optimizers alone."""

from dataclasses import dataclass

from references import Bench
from twinstep import Definition


@dataclass(frozen=True, kw_only=True)
class Slopes(Definition):
    shapes: dict[str, tuple[int, ...]]

    def _loss(self, module, batch):
        return {"loss": sum((getattr(module, n)[...] * batch[n]).sum() for n in self.shapes)}

    def flax(self, facts, rngs):
        import jax.numpy as jnp
        from flax import nnx

        class Twin(nnx.Module):
            def __call__(module, batch, knobs):
                return self._loss(module, batch)

        twin = Twin()
        for name, shape in self.shapes.items():
            setattr(twin, name, nnx.Param(jnp.zeros(shape)))
        return twin

    def torch(self, facts):
        import torch

        class Twin(torch.nn.Module):
            def forward(module, batch, knobs):
                return self._loss(module, batch)

        twin = Twin()
        for name, shape in self.shapes.items():
            setattr(twin, name, torch.nn.Parameter(torch.zeros(shape)))
        return twin


def slopes_bench(backend, weights, **config):
    """Its batches have one example."""
    model = {"_target_": "slopes.Slopes", "shapes": {n: list(a.shape) for n, a in weights.items()}}
    return Bench(backend, {}, weights, model=model, schedule={"batch_size": 1}, **config)
