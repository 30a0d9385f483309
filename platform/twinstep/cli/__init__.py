"""Implements the commands, each in a module of its own."""
