"""Pictures with captions: in sibling files, in tables, or in tar shards."""
