"""Which decision log is kept, and what goes into it."""

from dataclasses import dataclass
from typing import Final

from rolegate.model.errors import Error

DATABASE: Final = "database"
RETENTION_DAYS, LONGEST_RETENTION = 30, 36_500


@dataclass(frozen=True, slots=True)
class LogSettings:
    target: str  # a file, "-" for standard output, or DATABASE
    objects: bool  # whether the addresses and objects of an allowed call are logged
    retention_days: int


def log_settings(target: str | None, objects: bool, days: int | None) -> LogSettings | None:
    """Returns None if no log is kept. Raises Error for a setting that would have no effect."""
    if days is not None and target != DATABASE:
        raise Error(f'a retention needs the decision log "{DATABASE}"')
    if days is not None and not (type(days) is int and 1 <= days <= LONGEST_RETENTION):
        raise Error(f"a retention is a whole number of days, from 1 to {LONGEST_RETENTION:,}")
    if objects and target is None:
        raise Error("logging objects needs a decision log")
    return None if target is None else LogSettings(target, objects, days or RETENTION_DAYS)
