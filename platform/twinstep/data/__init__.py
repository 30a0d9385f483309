"""Datasets, and the batch of every step."""
