"""Handles a model's definition and tensors, whatever its framework."""
