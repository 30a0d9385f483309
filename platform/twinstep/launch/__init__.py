"""The processes of one attempt at a run."""
