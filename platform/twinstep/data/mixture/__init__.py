"""Mixes several datasets by weight."""
