"""Convex fits on features."""
