"""`rolegate decisions`."""


def decisions() -> None:
    """Show the checks that were kept, newest first."""
