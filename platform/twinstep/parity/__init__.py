"""Compares a model's twins, and finds where they begin to differ."""
