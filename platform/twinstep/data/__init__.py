"""Opens datasets, and builds the batch of every step."""
