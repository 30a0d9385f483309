"""Replaces attention and recurrent layers by whole JAX functions, while a model is traced.

torch would write them out as many small operators. It is the dispatcher that is told to replace
them, so it makes no difference how a model calls them, and autocast has already had its turn.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from twinstep_bridge import internals
from twinstep_bridge.fused import attention, recurrent
from twinstep_bridge.known import KnownValues
from twinstep_bridge.lines import untraceable

_KEY = "AutogradCPU"


@contextlib.contextmanager
def fusing(known: KnownValues) -> Iterator[None]:
    replacements: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": functools.partial(attention.replacement, known),
        "embedding": _refuse_sparse,
        **recurrent.REPLACEMENTS,
    }
    with internals.temporary_library("aten") as library:
        for name, replacement in replacements.items():
            own = torch.library.get_kernel(f"aten::{name}", _KEY)
            library.impl(name, functools.partial(_call, replacement, own), _KEY, with_keyset=True)
        yield


def _refuse_sparse(
    table: Any, indices: Any, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if sparse and table.requires_grad:
        raise untraceable("asks for an embedding's sparse gradient", "Set sparse=False.")
    return NotImplemented


def _call(replacement: Callable[..., Any], own: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Leaves to torch what a replacement declines, and what another thread computes meanwhile."""
    result = replacement(*args, **kwargs) if internals.is_tracing() else NotImplemented
    return own.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result
