"""Admin pages for a host application to mount: members, roles, keys, activity and Why?."""

from rolegate.console._console import Console

__all__ = ["Console"]
