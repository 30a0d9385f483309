"""Sends large float32 matrix products to oneDNN on AMD's processors.

torch gives them to MKL, which uses AVX-512 only on Intel's, and so takes twice as long.
"""

import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinstep_lightning.internals import never_compile, onednn_linear

_FEWEST_PRODUCTS, _SHORTEST_SIDE = 2**21, 8
"""Below these, oneDNN's cost for each call outweighs its speed."""


def is_quicker() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@functools.cache
def use_onednn() -> torch.library.Library:
    """Replaces the CPU kernels of `mm` and `addmm`, for as long as the cache holds the result.

    They lie below autograd, so every kind of layer and its backward pass get them.
    """
    never_compile(_kernel)  # After a graph break, the compiler would take it for the model's code.
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "mm.out", "addmm", "addmm.out"):
        kernel = functools.partial(_kernel, torch.library.get_kernel(f"aten::{name}", "CPU"))
        with warnings.catch_warnings(action="ignore"):  # torch warns of any replaced kernel.
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _kernel(stock: Any, keys: Any, *tensors: Tensor, **options: Any) -> Any:
    *bias, a, b = tensors
    if _suits(a, b) and options.keys() <= {"out"} and all(_is(each, b.shape[1]) for each in bias):
        if (out := options.get("out")) is None:
            return _product(a, b, *bias)
        if _is(out, len(a), b.shape[1]):
            return out.copy_(_product(a, b, *bias))
    return stock.call_boxed(keys, *tensors, **options)


def _is(tensor: Tensor, *shape: int) -> bool:
    return tensor.shape == shape and tensor.dtype == torch.float32


def _suits(a: Tensor, b: Tensor) -> bool:
    if not (a.ndim == b.ndim == 2 and a.numel() * (columns := b.shape[1]) >= _FEWEST_PRODUCTS):
        return False
    is_thin = min(*a.shape, columns) < _SHORTEST_SIDE
    fits = a.shape[1] == len(b) and a.dtype == b.dtype == torch.float32
    return fits and not is_thin and bool(torch.backends.mkldnn.enabled)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None:
        return onednn_linear(a, b.T, bias.contiguous())
    # oneDNN copies a transposed left factor, as in a weight's gradient. The smaller one is chosen.
    if not a.is_contiguous() and b.numel() + len(a) * b.shape[1] < a.numel():
        return onednn_linear(b.T, a).T.contiguous()
    return onednn_linear(a, b.T)
