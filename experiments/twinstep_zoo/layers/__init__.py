"""Defines the layers and losses that several systems use, once for each framework."""
