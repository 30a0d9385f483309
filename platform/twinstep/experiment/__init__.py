"""The one place where a config becomes data, a model, a timeline and a trainer."""
