"""What Activity's two lists and their exports are narrowed to, as the page's URL says."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from rolegate.console._screen import Screen

_SHARED = ("period", "search", "user")
# `refusal` is "CODE:TOOL". Only `search` matches part of a name.
_OF_CALLS = (*_SHARED, "refused", "tool", "key", "app", "refusal")


class Period(NamedTuple):
    title: str
    interval: timedelta  # the time that one bar of the chart covers
    bars: int

    def start(self) -> datetime:
        """Returns the start of the first bar, rounded so that the last bar includes now."""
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


class Filters:
    """Every link between the lists is made by `url`, so that none drops a filter by accident."""

    def __init__(self, screen: Screen) -> None:
        self._screen, query = screen, screen.visit.request.query_params
        self.given = {name: screen.param(name) for name in _OF_CALLS}
        # A caller can name any tool, even one with spaces around it.
        self.given |= {name: query.get(name, "") for name in ("tool", "refusal")}

    def url(self, page: str, **changed: str) -> str:
        """Returns the first page of a list or its export, with the filters that apply to it."""
        names = _OF_CALLS if page.startswith("activity") else _SHARED
        return self._screen.url(page, **{name: self.given[name] for name in names} | changed)

    @property
    def period_of_calls(self) -> str:
        """The chart needs a start, so "all time" means its longest period."""
        chosen = self.given["period"]
        return chosen if chosen in PERIODS else "year" if chosen == "all" else "day"

    def of_calls(self) -> dict[str, Any]:
        """Returns the fields that ListDecisions and SummarizeDecisions share."""
        code, _, tool = self.given["refusal"].partition(":")
        return {name: self.given[name] for name in ("search", "user", "tool", "app")} | {
            "key_id": self.given["key"],
            "refusal": {"code": code, "tool": tool} if self.given["refusal"] else None,
            "since": PERIODS[self.period_of_calls].start(),
        }

    def of_changes(self) -> dict[str, Any]:
        """Returns the fields of ListHistory."""
        period = PERIODS.get(self.given["period"])
        fields = {name: self.given[name] for name in ("search", "user")}
        shown = {"with_subjects": True, "plain_words": True}
        return fields | {"since": period and period.start()} | shown
