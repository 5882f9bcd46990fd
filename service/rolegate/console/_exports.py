"""Downloads of Activity and History as CSV. They are streamed, so they have no size limit."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from grpc import StatusCode
from starlette.responses import Response, StreamingResponse

from rolegate.client import RolegateError
from rolegate.client.paging import pages
from rolegate.common.text import csv_text
from rolegate.console import _words
from rolegate.console._activity import decision_filters, within_period
from rolegate.console._screen import Screen, WorkspacePage
from rolegate.pages.rendering import HEADERS

_PAGE = 1000
_Rows = Iterator[Sequence[str | datetime]]


class ActivityExport(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        filters, told = decision_filters(screen), []

        async def read(token: str) -> Any:
            return await screen.ask("ListDecisions", **filters, page_size=_PAGE, page_token=token)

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
                )
            for gap in page.gaps:  # list gaps, so that the file is not taken to be complete
                if gap not in told:
                    told.append(gap)
                    note = (
                        f"decisions were lost until {gap.end_time.ToDatetime():%Y-%m-%d %H:%M:%S}"
                    )
                    yield gap.start_time.ToDatetime(), "", "", "", "gap", "", note, ""

        header = (
            "Time (UTC)",
            "Person",
            "Key or app",
            "Tool",
            "Verdict",
            "Objects",
            "Notes",
            "Call",
        )
        try:
            return await _download("decisions.csv", header, read, rows)
        except RolegateError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            return screen.render("no_activity.html", 404)


class HistoryExport(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        labels = await screen.labels()

        async def read(token: str) -> Any:
            fields = {"user": screen.param("user"), "page_size": _PAGE, "page_token": token}
            return within_period(screen, await screen.ask("ListHistory", **fields))

        def rows(page: Any) -> _Rows:
            for entry in page.entries:
                who = entry.time.ToDatetime(), entry.actor, _words.author(entry), entry.action
                for change, lines in (("removed", entry.removed), ("added", entry.added)):
                    yield from ((*who, change, _words.rule(line, labels), line) for line in lines)

        header = ("Time (UTC)", "By", "How", "Action", "Change", "What", "Line")
        return await _download("changes.csv", header, read, rows)


async def _download(
    name: str,
    header: Sequence[str],
    read: Callable[[str], Awaitable[Any]],
    rows: Callable[[Any], _Rows],
) -> Response:
    """Streams the file.

    The first page is read before the response starts, so that a refusal can be shown as a page. A
    later failure aborts the download.
    """
    remaining = pages(read)
    first = await anext(remaining)

    async def text() -> AsyncIterator[str]:
        # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
        yield "\N{BYTE ORDER MARK}" + csv_text([header, *rows(first)])
        async for page in remaining:
            yield csv_text(rows(page))

    headers = HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(text(), headers=headers, media_type="text/csv")
