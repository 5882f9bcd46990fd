"""The Activity and History pages and their downloads: a workspace's calls, and its changes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple

from grpc import StatusCode
from starlette.responses import Response, StreamingResponse

from rolegate.client import RolegateError
from rolegate.client.paging import pages
from rolegate.common.profiles import known_as
from rolegate.common.text import csv_text
from rolegate.console import _words
from rolegate.console._screen import PAGE, Screen
from rolegate.pages.serving import HEADERS
from rolegate.v1.admin_pb2 import ListHistoryResponse
from rolegate.v1.decisions_pb2 import ListDecisionsResponse

_Rows = Iterator[Sequence[str | datetime]]
_EXPORT_PAGE, _ROWS_AT_ONCE = 1000, 100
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


async def activity_page(screen: Screen) -> Response:
    filters, paging = _filters(screen), screen.paging()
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
        meant=[] if listed.decisions else await screen.people_like(filters["user"]),
    )


async def history_page(screen: Screen) -> Response:
    paging = screen.paging()
    page = {"page_size": PAGE, "page_token": paging.token}
    listed = await screen.search("ListHistory", user=screen.param("user"), **page)
    listed = paging.note(_within_period(screen, listed or ListHistoryResponse()))
    values = {"entries": listed.entries, "labels": await screen.labels(), "periods": PERIODS}
    shown = (line for one in listed.entries for line in (*one.removed[:5], *one.added[:5]))
    await screen.look_up(filter(None, map(_words.user_in, shown)))
    meant = [] if listed.entries else await screen.people_like(screen.param("user"))
    return screen.render("history.html", paging=paging, meant=meant, **values)


def _filters(screen: Screen) -> dict[str, Any]:
    return {
        "user": screen.param("user"),
        "tool": screen.param("tool"),
        "refused": bool(screen.param("refused")),
        "since": PERIODS[_period(screen)].start(),
    }


def _within_period(screen: Screen, page: ListHistoryResponse) -> ListHistoryResponse:
    """Drops the entries that are older than the chosen period, if one is chosen."""
    if period := PERIODS.get(screen.param("period")):
        start = period.start()
        kept = [entry for entry in page.entries if entry.time.ToDatetime(UTC) >= start]
        if len(kept) < len(page.entries):
            return ListHistoryResponse(entries=kept)
    return page


def _period(screen: Screen) -> str:
    return screen.param("period") if screen.param("period") in PERIODS else "day"


async def activity_csv(screen: Screen) -> Response:
    told = []

    def rows(page: Any) -> _Rows:
        for one in page.decisions:
            used = [(one.object_kind, one.object)] if one.object and not one.allowed else []
            used += ((each.kind, each.object) for each in one.objects)
            notes = {"confirmed": one.confirmed, "dry run": one.audit_only}
            notes[f"went on without {one.object}"] = one.allowed and one.object
            notes["too many objects to keep"] = one.objects_omitted
            yield (
                one.time.ToDatetime(),
                one.user,
                one.key_id or one.app,
                one.tool,
                one.code or "allowed",
                ", ".join(f"{kind} {value}" for kind, value in used),
                ", ".join(note for note, holds in notes.items() if holds),
                one.call_id,
                one.profile.display_name,
                one.profile.email,
            )
        for gap in page.gaps:  # list gaps, so that the file is not taken to be complete
            if gap not in told:
                told.append(gap)
                note = f"decisions were lost until {gap.end_time.ToDatetime():%Y-%m-%d %H:%M:%S}"
                yield gap.start_time.ToDatetime(), "", "", "", "gap", "", note, "", "", ""

    header = ["Time (UTC)", "Person", "Key or app", "Tool", "Verdict", "Objects", "Notes", "Call"]
    header += "Display name", "Email"
    request = screen.request("ListDecisions", **_filters(screen), page_size=_EXPORT_PAGE)
    try:
        return await _download("decisions.csv", header, pages(screen.admin.send, request), rows)
    except RolegateError as error:
        if error.code is not StatusCode.FAILED_PRECONDITION:
            raise
        return screen.render("no_activity.html", 404)


async def history_csv(screen: Screen) -> Response:
    labels, kinds = await screen.labels(), screen.access.kinds

    async def send(request: Any) -> Any:
        return _within_period(screen, await screen.admin.send(request))

    def rows(page: Any) -> _Rows:
        for entry in page.entries:
            who = entry.time.ToDatetime(), entry.actor, _words.author(entry), entry.action
            names = known_as(entry.actor_profile), known_as(entry.profile)
            for change, lines in (("removed", entry.removed), ("added", entry.added)):
                for line in lines:
                    yield *who, change, _words.rule(line, labels, kinds), line, *names

    header = ("Time (UTC)", "By", "How", "Action", "Change", "What", "Line", "By name", "Of name")
    request = screen.request("ListHistory", user=screen.param("user"), page_size=_EXPORT_PAGE)
    return await _download("changes.csv", header, pages(send, request), rows)


async def _download(
    name: str, header: Sequence[str], remaining: AsyncIterator[Any], rows: Callable[[Any], _Rows]
) -> Response:
    """Streams a CSV file of any size. A failure after the first page aborts the download."""
    # Read this before the response starts, so that a refusal can be shown as a page.
    first = await anext(remaining)

    async def text() -> AsyncIterator[str]:
        # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
        yield "\N{BYTE ORDER MARK}" + csv_text([header])
        page = first
        while page is not None:
            left = rows(page)
            while some := list(islice(left, _ROWS_AT_ONCE)):
                yield csv_text(some)
                await asyncio.sleep(0)  # in the gateway, tool calls share this event loop
            page = await anext(remaining, None)

    headers = HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(text(), headers=headers, media_type="text/csv")
