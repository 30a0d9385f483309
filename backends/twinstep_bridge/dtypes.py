"""Converts types and values between torch and JAX. JAX holds 64-bit types in 32 bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def to_jax(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_torch(dtype: Any) -> torch.dtype:
    """Takes int32 for int64, as the Lightning backend does: torch's losses and indices need it."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = jnp.dtype(dtype).name
    return getattr(torch, "int64" if name == "int32" else name)


def abstract(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), to_jax(tensor.dtype))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a tensor's values in their own type, sharing their memory where NumPy can."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def as_tensor(array: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    array = np.array(array)
    exact = array.astype(np.float32) if array.dtype == jnp.bfloat16 else array
    return torch.from_numpy(exact).to(dtype or to_torch(array.dtype))
