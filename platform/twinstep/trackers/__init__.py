"""Copies of a run's results for outside dashboards."""
