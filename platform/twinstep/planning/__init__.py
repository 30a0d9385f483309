"""Works out what a run would do and need, from shapes alone."""
