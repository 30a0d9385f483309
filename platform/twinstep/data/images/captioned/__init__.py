"""Reads pictures whose captions are in sibling files, in tables or in tar shards."""
