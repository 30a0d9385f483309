"""Rewrites torch's random operators in terms of numbered draws, which JAX makes from a step's key.

A draw's number comes from torch's own generator. Activation checkpointing rewinds that generator,
so a block that is computed again gets the same numbers, and the same dropout.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from twinstep.contracts.seeding import seeded
from twinstep_bridge import internals
from twinstep_bridge.lines import untraceable
from twinstep_bridge.registry import lowering_of

_SEED = 0x7A11_5EED
_KEYS: list[jax.Array] = []
_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu").default  # noqa: B009
"""Is tagged as random but never draws, and its backward pass cannot follow its decomposition."""

torch.library.define("twinstep::draw", "(Tensor like, int number, bool normal) -> Tensor")
DRAW = torch.ops.twinstep.draw.default


def drawn(key: jax.Array, shape: tuple[int, ...], number: int, normal: bool) -> jax.Array:
    distribution = jax.random.normal if normal else jax.random.uniform
    return distribution(jax.random.fold_in(key, number), shape)


@torch.library.register_fake(DRAW)
def _blank(like: Tensor, number: int, normal: bool) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.float32)


@torch.library.impl("twinstep::draw", "cpu")
def _eagerly(like: Tensor, number: int, normal: bool) -> Tensor:
    return torch.from_numpy(np.array(drawn(_KEYS[-1], tuple(like.shape), number, normal)))


@contextlib.contextmanager
def numbering() -> Iterator[None]:
    """Makes the draws get the same numbers in every trace, and in every process."""
    with seeded(_SEED):
        yield


class Draws(internals.TorchDispatchMode):
    """Replaces the random operators that are called while it is entered."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in func.tags and func is not _FLASH
        if not is_random or lowering_of(func):
            return func(*args, **kwargs)
        if kwargs.pop("generator", None) is not None:
            raise untraceable("draws from a torch.Generator of its own", _FIXED)
        if rewrite := _REWRITES.get(func.overloadpacket.__name__):
            result = rewrite(*args, **kwargs)
            return args[0].copy_(result) if internals.schema(func).is_mutable else result
        if decomposition := internals.decompositions().get(func):
            with self:
                return decomposition(*args, **kwargs)
        return func(*args, **kwargs)


@contextlib.contextmanager
def as_in_jax(key: jax.Array) -> Iterator[None]:
    """Makes eager torch draw what a traced function would draw from `key`."""
    _KEYS.append(key)
    try:
        with numbering(), Draws():
            yield
    finally:
        _KEYS.pop()


_FIXED = (
    "Leave the seeding to Twinstep, which does it for each step. For fixed noise, draw it once in "
    "__init__ and keep it in a buffer."
)


def _draw(shape: Any, normal: bool = False) -> Tensor:
    with internals.plain_tensors():
        if torch.initial_seed() != _SEED:
            raise untraceable("draws after it has seeded torch itself", _FIXED)
        number = int(torch.randint(2**31, ()))
    return DRAW(torch.empty(tuple(shape), dtype=torch.bool), number, normal)


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def alike(x: Tensor, *bounds: int, dtype: Any = None, **_: Any) -> Tensor:
        return make(*bounds, x.shape, dtype=dtype or x.dtype)

    return alike


def _rand(size: Any, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    # Rounding to a narrower type must not reach 1.
    values = _draw(size)
    return (
        values if dtype == values.dtype else values.clamp(max=1 - torch.finfo(dtype).eps).to(dtype)
    )


def _randn(size: Any, dtype: Any = None, **_: Any) -> Tensor:
    if dtype and dtype.is_complex:
        return (torch.complex(_draw(size, True), _draw(size, True)) * 0.5**0.5).to(dtype)
    return _draw(size, normal=True).to(dtype or torch.get_default_dtype())


def _randint(*arguments: Any, dtype: Any = None, **_: Any) -> Tensor:
    *_, low, high, size = 0, *arguments  # type: ignore[assignment]
    # One draw has 23 bits, which would favour some values of a wide range.
    bits = (_draw(size) * 2**16).long() * 2**15 + (_draw(size) * 2**15).long()
    if not 0 < high - low <= 2**24:
        raise untraceable(
            f"draws whole numbers from {low} to {high}", "Draw from 1 to 16,777,216 values at once."
        )
    return (bits % (high - low) + low).to(dtype or torch.int64)


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    return (_draw(x.shape) < (x if p is None else p)).to(x.dtype)


def _bernoulli_in_place(x: Tensor, p: Any = 0.5) -> Tensor:
    return _bernoulli(x, p)


def _normal(mean: Any, std: Any = 1.0, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    given = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = size if size is not None else torch.broadcast_shapes(*(each.shape for each in given))
    return _randn(shape, given[0].dtype if given else dtype) * std + mean


def _normal_in_place(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _randn(x.shape, x.dtype) * std + mean


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return _rand(x.shape, x.dtype) * (high - low) + low


def _exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    return (-torch.log1p(-_draw(x.shape).clamp(min=2**-24)) / rate).to(x.dtype)


def _gamma(shape: Tensor) -> Tensor:
    return _log_gamma(shape).exp().clamp(min=torch.finfo(shape.dtype).tiny).to(shape.dtype)


def _dirichlet(concentration: Tensor) -> Tensor:
    limits = torch.finfo(concentration.dtype)
    shares = _log_gamma(concentration).softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2)
    return shares.to(concentration.dtype)


def _log_gamma(shape: Tensor) -> Tensor:
    """Follows Marsaglia and Tsang for `shape + 1`. Under 5% of the proposals fail."""
    d, size = shape.float() + 2 / 3, (8, *shape.shape)
    x = _draw(size, normal=True)
    log_v = 3 * torch.log1p(x / (9 * d).sqrt())
    accepted = _draw(size).log() < x * x / 2 + d * (1 - log_v.exp() + log_v)
    first = log_v.gather(0, accepted.int().argmax(0, keepdim=True))[0]
    return d.log() + first - _exponential(d) / shape


def _randperm(count: int, dtype: Any = None, **_: Any) -> Tensor:
    return _draw((count,)).argsort().to(dtype or torch.int64)


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """Takes the winners of a race in which each option arrives at a rate that is its weight."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights.float() / _exponential(weights.float())
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


_REWRITES: dict[str, Callable[..., Tensor]] = {
    "rand": _rand,
    "rand_like": _like(_rand),
    "randn": _randn,
    "randn_like": _like(_randn),
    "randint": _randint,
    "randint_like": _like(_randint),
    "randperm": _randperm,
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_in_place,
    "normal": _normal,
    "normal_": _normal_in_place,
    "uniform_": _uniform,
    "exponential_": _exponential,
    "multinomial": _multinomial,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
}
