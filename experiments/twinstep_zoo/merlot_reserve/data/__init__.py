"""From video files to cached segments. Nothing here depends on a model's settings."""
