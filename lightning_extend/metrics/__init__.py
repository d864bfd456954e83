"""Metrics, as torchmetrics classes."""
