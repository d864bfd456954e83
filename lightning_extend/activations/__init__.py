"""Stored activations: one store, in memory and then on disk, and the caches on it."""
