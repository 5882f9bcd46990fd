"""Limits how fast each of many parties may spend something, such as requests or seconds."""

from collections.abc import Hashable
from time import monotonic

_FEW = 1000


class Budgets:
    """A token bucket for each party. It holds up to `burst`, and gains `rate` every second.

    A party may spend more than it has, and is then in debt until the bucket has refilled to zero.
    """

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._refill_time = burst / rate
        self._full_at: dict[Hashable, float] = {}  # a party that is missing has a full bucket
        self._tidy_at = _FEW

    def spend(self, party: Hashable, amount: float = 1) -> None:
        now = monotonic()
        self._full_at[party] = max(self._full_at.get(party, now), now) + amount / self._rate
        if len(self._full_at) > self._tidy_at:
            self._full_at = {other: at for other, at in self._full_at.items() if at > now}
            self._tidy_at = max(_FEW, 2 * len(self._full_at))

    def wait(self, party: Hashable) -> float:
        """Returns the seconds until the party is out of debt, which is 0 if it has none."""
        full_at = self._full_at.get(party)
        return 0 if full_at is None else max(0, full_at - self._refill_time - monotonic())

    def forgive(self, party: Hashable) -> None:
        self._full_at.pop(party, None)
