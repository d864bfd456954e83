"""Plain functions that measure a model, and their results."""
