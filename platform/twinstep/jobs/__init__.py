"""The training command: one run, from its overrides to its exit status."""
