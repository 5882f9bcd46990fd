"""Decides whose lines a full log loses, and counts them."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing it would load Casbin, which a proxy does not need
    from rolegate.store.source import Logger

SERVICE_LOG = "service log"  # the one log that cannot report its own failure to write


class Reserve:
    """The last `size` bytes of a log's buffer, of which one user may fill only an eighth.

    Whoever floods the log then loses their own decisions, and nobody else's.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: Counter[str] = Counter()

    def is_spared(self, size: int, room: int) -> bool:
        """Returns whether `size` bytes fit without it. `room` is what the whole buffer has free."""
        if fits := room - size >= self._size:
            self._taken.clear()
        return fits

    def admits(self, user: str, size: int, room: int) -> bool:
        if not self.is_spared(size, room):
            if size > room or self._taken[user] + size > self._size // 8:
                return False
            self._taken[user] += size
        return True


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
