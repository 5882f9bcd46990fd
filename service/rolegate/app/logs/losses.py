"""Counts what a log could not write, and says so in the service's own log."""

from collections.abc import Callable

from rolegate.store.source import Logger

OWN = "service log"  # which has nowhere to say that it cannot be written


class Losses:
    """Its owner calls it under a lock."""

    def __init__(self, name: str, log: Logger) -> None:
        self._name = name
        self._log = log
        self._count: Callable[[int], None] | None = None
        self._lost = self._reported = 0

    def count_with(self, count: Callable[[int], None]) -> None:
        """`count` hears of each loss, and of those so far."""
        self._count = count
        count(self._lost)

    def add(self, lost: int, cause: str) -> None:
        """Logs only the loss that begins a run of them."""
        began = self._lost == self._reported
        self._lost += lost
        if self._count:
            self._count(lost)
        if began and self._name != OWN:
            self._log.error(f"cannot write the {self._name}", cause=cause)

    def report(self) -> None:
        """Logs how many there were, if a run of losses has just ended."""
        if lines := self._lost - self._reported:
            self._reported = self._lost
            # The total too, since this line may itself be lost.
            self._log.error(f"{self._name} lines lost", lines=lines, total=self._lost)
