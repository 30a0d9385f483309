"""What a run would do and need, worked out from shapes alone."""
