"""Activity's two pages: a workspace's calls, and its changes."""

from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.console._activity_filters import PERIODS, Filters
from rolegate.console._screen import PAGE, Paging, Screen
from rolegate.v1.admin_pb2 import ListHistoryResponse
from rolegate.v1.decisions_pb2 import ListDecisionsResponse, SummarizeDecisionsResponse

# Each request searches a limited range, so a rare filter needs several to fill a page. Those for
# calls reach as far back as the chart counts.
_SEARCHES_OF_CALLS, _SEARCHES_OF_CHANGES = 25, 5


async def activity_page(screen: Screen) -> Response:
    filters, paging = Filters(screen), screen.paging()
    fields, period = filters.of_calls(), PERIODS[filters.period_of_calls]
    bars = {"interval_seconds": int(period.interval.total_seconds()), "interval_count": period.bars}
    try:
        summary = await screen.search("SummarizeDecisions", **fields, **bars)
    except RolegateError as error:
        if error.code is not StatusCode.FAILED_PRECONDITION:
            raise
        return screen.render("no_activity.html", filters=filters)
    listed = ListDecisionsResponse()
    fields["refused"] = bool(filters.given["refused"])
    if summary and _may_have_calls(summary):
        await _fill(screen, paging, listed, "decisions", _SEARCHES_OF_CALLS, fields)
    return screen.render(
        "activity.html",
        filters=filters,
        summary=summary,
        start=fields["since"],
        period=period,
        periods=PERIODS,
        chosen=filters.period_of_calls,
        listed=listed,
        paging=paging,
        meant=[] if listed.decisions else await screen.people_like(fields["user"]),
    )


async def history_page(screen: Screen) -> Response:
    filters, paging, listed = Filters(screen), screen.paging(), ListHistoryResponse()
    await _fill(screen, paging, listed, "entries", _SEARCHES_OF_CHANGES, filters.of_changes())
    return screen.render(
        "history.html",
        filters=filters,
        entries=listed.entries,
        has_older=bool(listed.next_page_token),
        labels=await screen.labels(),
        periods=PERIODS,
        paging=paging,
        meant=[] if listed.entries else await screen.people_like(filters.given["user"]),
    )


def _may_have_calls(summary: SummarizeDecisionsResponse) -> bool:
    """If the summary went through the whole period in vain, the list need not do so again."""
    counted = any(one.allowed or one.refused for one in summary.intervals)
    return counted or summary.HasField("counted_since")


async def _fill(
    screen: Screen, paging: Paging, listed: Any, field: str, searches: int, filters: dict[str, Any]
) -> None:
    """Adds the current page's items to `field` of `listed`, the empty response of a List RPC."""
    method, items = listed.DESCRIPTOR.name.removesuffix("Response"), getattr(listed, field)
    token = paging.token
    for _ in range(searches):
        more = await screen.search(method, **filters, page_size=PAGE - len(items), page_token=token)
        if more is None:
            return
        items.extend(getattr(more, field))
        token = listed.next_page_token = more.next_page_token
        if len(items) == PAGE or not token:
            break
    paging.note(listed)
