"""Phases and the curves of their knobs."""
