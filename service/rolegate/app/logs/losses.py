"""Counts the lines that a log has lost."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing it would load Casbin, which a proxy does not need
    from rolegate.store.source import Logger

SERVICE_LOG = "service log"  # the one log that cannot report its own failure to write


class Losses:
    """Counts the lines that a log could not write, and reports them. Call it under a lock."""

    def __init__(self, name: str, log: "Logger") -> None:
        self._name = name
        self._log = log
        self._count: Callable[[int], None] | None = None
        self._lost = self._reported = 0

    def count_with(self, count: Callable[[int], None]) -> None:
        """Calls `count` with the number lost so far, and then at each further loss."""
        self._count = count
        count(self._lost)

    def add(self, lost: int, cause: str) -> None:
        """Counts a loss. Only the first of a series is logged."""
        began = self._lost == self._reported
        self._lost += lost
        if self._count:
            self._count(lost)
        if began and self._name != SERVICE_LOG:
            self._log.error(f"cannot write the {self._name}", cause=cause)

    def report(self) -> None:
        """Logs how many lines were lost since the last report, if any were."""
        if lines := self._lost - self._reported:
            self._reported = self._lost
            # The total too, since this line may itself be lost.
            self._log.error(f"{self._name} lines lost", lines=lines, total=self._lost)
