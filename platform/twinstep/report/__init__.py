"""One HTML file about some runs, which needs nothing beside it."""
