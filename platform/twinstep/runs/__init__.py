"""Manages the run folder and what it holds."""
