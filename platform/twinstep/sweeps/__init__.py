"""Trains many runs, on this machine or on SLURM, by grid or by search."""
