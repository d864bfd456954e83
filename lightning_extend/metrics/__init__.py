"""Metrics, as torchmetrics classes."""

from .cannibalisation import Cannibalisation
from .drift import LogitDrift
from .error import ErrorRate

__all__ = ["Cannibalisation", "ErrorRate", "LogitDrift"]
