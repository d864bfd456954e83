"""Scalars, tables and figures for loggers, the terminal and HTML."""
