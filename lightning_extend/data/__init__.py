"""Data modules and model factories for the command line."""
