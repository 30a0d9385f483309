"""Defines the protocols and value types that the core, the backends and users' code share."""
