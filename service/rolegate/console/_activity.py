"""The Activity and History pages: the calls decided in a workspace, and the changes made to it."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console._paging import PAGE
from rolegate.console._screen import Screen, WorkspacePage
from rolegate.v1.admin_pb2 import ListHistoryResponse
from rolegate.v1.decisions_pb2 import ListDecisionsResponse

_SEARCHES = 5  # each request scans a limited range, so a rare filter may need several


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


class ActivityPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        filters, paging = decision_filters(screen), screen.paging()
        period = PERIODS[chosen := _period(screen)]
        try:
            summary = await screen.search(
                "SummarizeDecisions",
                user=filters["user"],
                tool=filters["tool"],
                since=filters["since"],
                interval_seconds=int(period.interval.total_seconds()),
                interval_count=period.bars,
            )
        except RolegateError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            return screen.render("no_activity.html")
        listed = ListDecisionsResponse(next_page_token=paging.token)
        for _ in range(_SEARCHES):
            page = {"page_size": PAGE, "page_token": listed.next_page_token}
            listed = await screen.search("ListDecisions", **filters, **page) or type(listed)()
            if listed.decisions or not listed.next_page_token:
                break
        return screen.render(
            "activity.html",
            summary=summary,
            start=filters["since"],
            period=period,
            periods=PERIODS,
            chosen=chosen,
            listed=paging.note(listed),
            paging=paging,
        )


class HistoryPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        paging = screen.paging()
        page = {"page_size": PAGE, "page_token": paging.token}
        listed = await screen.search("ListHistory", user=screen.param("user"), **page)
        listed = paging.note(within_period(screen, listed or ListHistoryResponse()))
        values = {"entries": listed.entries, "labels": await screen.labels(), "periods": PERIODS}
        return screen.render("history.html", paging=paging, **values)


def decision_filters(screen: Screen) -> dict[str, Any]:
    return {
        "user": screen.param("user"),
        "tool": screen.param("tool"),
        "refused": bool(screen.param("refused")),
        "since": PERIODS[_period(screen)].start(),
    }


def within_period(screen: Screen, page: ListHistoryResponse) -> ListHistoryResponse:
    """Drops the entries that are older than the chosen period, if one is chosen."""
    if period := PERIODS.get(screen.param("period")):
        start = period.start()
        kept = [entry for entry in page.entries if entry.time.ToDatetime(UTC) >= start]
        if len(kept) < len(page.entries):
            return ListHistoryResponse(entries=kept)
    return page


def _period(screen: Screen) -> str:
    return screen.param("period") if screen.param("period") in PERIODS else "day"
