"""Evaluates trained weights, and predicts with them."""
