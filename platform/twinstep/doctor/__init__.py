"""Checks that a machine or a cluster can train, before any experiment is spent on it."""
