"""rolegate in your own process, behind the client's interface. No service runs."""

from rolegate.embedded._async import AsyncEngine
from rolegate.embedded._sync import Engine

__all__ = ["AsyncEngine", "Engine"]
