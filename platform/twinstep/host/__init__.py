"""The machine that Twinstep runs on: its files, cache, GPUs, installed packages and SLURM."""
