"""Defines the residual block of latent diffusion's autoencoders, as `torch_residual` does."""

from flax import nnx
from jax import Array

from twinstep_zoo.layers.flax_ops import conv, group_norm


class Residual(nnx.Module):
    def __init__(
        self, c_in: int, c_out: int, groups: int, eps: float, shortcut: str, rngs: nnx.Rngs
    ) -> None:
        """Names the shortcut convolution `shortcut`, as its name varies among released weights."""
        self.norm1 = group_norm(c_in, groups, eps, rngs=rngs)
        self.conv1 = conv(c_in, c_out, rngs=rngs)
        self.norm2 = group_norm(c_out, groups, eps, rngs=rngs)
        self.conv2 = conv(c_out, c_out, rngs=rngs)
        self.shortcut = shortcut if c_in != c_out else None
        if self.shortcut:
            setattr(self, shortcut, conv(c_in, c_out, 1, rngs=rngs))

    def __call__(self, x: Array) -> Array:
        branch = self.conv2(nnx.silu(self.norm2(self.conv1(nnx.silu(self.norm1(x))))))
        return branch + (getattr(self, self.shortcut)(x) if self.shortcut else x)
