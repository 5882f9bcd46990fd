"""Runs rolegate inside your own process, with the same methods as a client and no service."""

from rolegate.app.webhook import Webhook
from rolegate.embedded._engines import AsyncEngine, Engine

__all__ = ["AsyncEngine", "Engine", "Webhook"]
