"""Builds the twins' inputs from segments, on the host and anew on every read."""
