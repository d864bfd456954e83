"""The W&B workspace."""

from ..reporting.dashboard import dashboard

__all__ = ["dashboard"]
