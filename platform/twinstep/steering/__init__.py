"""Calls a run's callbacks, and changes its course as they decide."""
