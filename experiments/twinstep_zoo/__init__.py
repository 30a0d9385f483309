"""Implements published systems, each as a `Definition` with a Flax twin and a torch twin."""
