"""Deals with the machine itself: its files, cache, GPUs, installed packages and SLURM."""
