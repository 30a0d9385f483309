"""What a model is, whatever its framework."""
