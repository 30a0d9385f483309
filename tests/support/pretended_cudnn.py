"""Lets a CPU reach JAX's wrapper of cuDNN's attention, with its checks and its partitioning."""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

from twinstep_jax import cudnn


def pretend_gpu(setattr):
    """Answers the two questions that tracing the kernel asks of the machine."""
    setattr(cudnn, "is_available", lambda: True)
    setattr(wrapper, "check_cudnn_version", lambda: 91200)


def run_on_cpu():
    """Makes the CPU take a GPU's path for good, with XLA's attention in place of the kernel."""
    pretend_gpu(setattr)
    choose = jax.lax.platform_dependent
    jax.lax.platform_dependent = lambda *x, cuda, default: choose(*x, cpu=cuda, default=default)
    mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
    mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


def _kernel(q_lengths, k_lengths, scale, mask_type, **_):
    options = {"scale": scale, "is_causal": "CAUSAL" in mask_type.name}
    if wrapper.has_padding(mask_type):
        options |= {"query_seq_lengths": q_lengths, "key_value_seq_lengths": k_lengths}
    return lambda q, k, v: jax.nn.dot_product_attention(q, k, v, **options)


def _forward(q, k, v, bias, q_lengths, k_lengths, *_, **options):
    statistics = [jnp.zeros((len(q), q.shape[2], q.shape[1]))] * options["is_training"]
    return _kernel(q_lengths, k_lengths, **options)(q, k, v), *statistics


def _backward(q, k, v, bias, q_lengths, k_lengths, *rest, **options):
    return jax.vjp(_kernel(q_lengths, k_lengths, **options), q, k, v)[1](rest[-1])
