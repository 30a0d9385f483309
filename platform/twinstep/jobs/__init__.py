"""Takes one training run from its overrides to its exit status."""
