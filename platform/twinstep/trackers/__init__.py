"""Copies a run's results to outside dashboards."""
