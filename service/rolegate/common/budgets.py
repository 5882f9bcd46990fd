"""Limits how fast each of many parties may spend something, such as requests or seconds."""

import math
from collections.abc import Hashable
from time import monotonic

_FEW = 1000


class Budgets:
    """A token bucket for each party. It holds up to `burst`, and gains `rate` every second.

    A party may spend more than it has, and is then in debt until the bucket has refilled to zero.
    Debt that would take more than `longest_wait` seconds to pay is forgiven.
    """

    def __init__(self, rate: float, burst: float, longest_wait: float = math.inf) -> None:
        self._rate = rate
        self._refill_time = burst / rate
        self._longest_refill = self._refill_time + longest_wait
        self._full_at: dict[Hashable, float] = {}  # a party that is missing has a full bucket
        self._tidy_at = _FEW

    def spend(self, party: Hashable, amount: float = 1) -> None:
        now = monotonic()
        full_at = max(self._full_at.get(party, now), now) + amount / self._rate
        self._full_at[party] = min(full_at, now + self._longest_refill)
        if len(self._full_at) > self._tidy_at:
            self._full_at = {other: at for other, at in self._full_at.items() if at > now}
            self._tidy_at = max(_FEW, 2 * len(self._full_at))

    def wait(self, party: Hashable) -> float:
        """Returns the seconds until the party is out of debt, which is 0 if it has none."""
        full_at = self._full_at.get(party)
        return 0 if full_at is None else max(0, full_at - self._refill_time - monotonic())
