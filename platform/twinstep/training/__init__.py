"""Holds the loop that both backends share, and the parts that it calls."""
