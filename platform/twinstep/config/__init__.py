"""Turns a command line into typed, checked settings."""
