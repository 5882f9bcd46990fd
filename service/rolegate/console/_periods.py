"""The spans of time that Activity shows."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple


class Period(NamedTuple):
    title: str
    interval: timedelta  # of one bar in the chart
    bars: int

    def start(self) -> datetime:
        """On a round time, such that the last bar holds the present."""
        seconds = self.interval.total_seconds()
        last = datetime.fromtimestamp(datetime.now(UTC).timestamp() // seconds * seconds, UTC)
        return last - self.interval * (self.bars - 1)


PERIODS = {
    "hour": Period("Last hour", timedelta(minutes=2), 31),
    "day": Period("Last 24 hours", timedelta(hours=1), 25),
    "week": Period("Last 7 days", timedelta(hours=6), 29),
    "month": Period("Last 30 days", timedelta(days=1), 31),
    "year": Period("Last year", timedelta(weeks=1), 54),
}
