"""From segments to what the twins read, on the host and anew on every read."""
