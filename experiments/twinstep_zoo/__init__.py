"""Published systems, each a definition with a Flax twin and a torch twin."""
