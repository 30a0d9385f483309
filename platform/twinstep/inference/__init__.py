"""Trained weights put to use: evaluation and prediction."""
