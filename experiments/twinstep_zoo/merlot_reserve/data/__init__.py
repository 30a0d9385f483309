"""Turns video files into cached segments. Nothing here depends on a model's settings."""
