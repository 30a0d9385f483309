"""Lays out phases and the curves of their knobs."""
