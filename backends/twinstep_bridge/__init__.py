"""Trains a torch module on the JAX backend, by tracing it and lowering its operators."""

from twinstep_bridge.registry import register

__all__ = ["register"]
