"""A tool's `limit`: how many calls one person may make in one workspace within a period."""

import re
from typing import NamedTuple

PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
MOST_CALLS = 100_000

_RATE = re.compile(rf"([1-9][0-9]{{0,8}}) *(?:/| per ) *({'|'.join(PERIODS)})s?").fullmatch


class Rate(NamedTuple):
    calls: int
    period: str  # a key of PERIODS

    @property
    def seconds(self) -> int:
        return PERIODS[self.period]

    def __str__(self) -> str:
        return f"{self.calls}/{self.period}"


def parse_rate(text: str) -> Rate | None:
    parts = _RATE(text.strip().lower())
    return Rate(int(parts[1]), parts[2]) if parts and int(parts[1]) <= MOST_CALLS else None
