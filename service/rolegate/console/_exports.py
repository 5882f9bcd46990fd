"""Activity's two lists as CSV files. New columns go last, so that programs find the old ones."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from grpc import StatusCode
from starlette.responses import Response, StreamingResponse

from rolegate.client import RolegateError
from rolegate.client.paging import MAX_PAGE_SIZE, pages
from rolegate.common.profiles import known_as
from rolegate.common.text import Cell, csv_text
from rolegate.console import _words
from rolegate.console._activity_filters import Filters
from rolegate.console._screen import Screen
from rolegate.pages.serving import HEADERS
from rolegate.v1.admin_pb2 import HistoryEntry, HistorySubject
from rolegate.v1.decisions_pb2 import LoggedDecision

_Rows = Iterator[Sequence[Cell]]
_ROWS_AT_ONCE = 100
_NAME_COLUMNS = ("Key name", "App calls itself")
_CALL_COLUMNS = (
    "Time (UTC)", "Person", "Key or app", "Tool", "Verdict", "Objects", "Notes", "Call",
    "Display name", "Email", *_NAME_COLUMNS,
)  # fmt: skip
_CHANGE_COLUMNS = (
    "Time (UTC)", "By", "How", "Action", "Change", "What", "Line", "By name", "Of name",
    "About", "Key or app", *_NAME_COLUMNS,
)  # fmt: skip


async def activity_csv(screen: Screen) -> Response:
    told = []

    def rows(page: Any) -> _Rows:
        yield from map(_call_row, page.decisions)
        for gap in page.gaps:  # list gaps, so that the file is not taken to be complete
            if gap not in told:
                told.append(gap)
                note = f"decisions were lost until {gap.end_time.ToDatetime():%Y-%m-%d %H:%M:%S}"
                cells = {"Time (UTC)": gap.start_time.ToDatetime(), "Verdict": "gap", "Notes": note}
                yield [cells.get(column, "") for column in _CALL_COLUMNS]

    fields = Filters(screen).of_calls() | {"refused": bool(screen.param("refused"))}
    request = screen.request("ListDecisions", **fields, page_size=MAX_PAGE_SIZE)
    remaining = pages(screen.admin.send, request)
    try:
        return await _download("decisions.csv", _CALL_COLUMNS, remaining, rows)
    except RolegateError as error:
        if error.code is not StatusCode.FAILED_PRECONDITION:
            raise
        return screen.render("no_activity.html", 404, filters=Filters(screen))


def _call_row(one: LoggedDecision) -> Sequence[Cell]:
    used = [(one.object_kind, one.object)] if one.object and not one.allowed else []
    used += ((each.kind, each.object) for each in one.objects)
    notes = {"confirmed": one.confirmed, "dry run": one.audit_only}
    notes[f"went on without {one.object}"] = one.allowed and bool(one.object)
    notes["too many objects to keep"] = one.objects_omitted
    return (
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
        *_names(one),
    )


async def history_csv(screen: Screen) -> Response:
    labels, kinds, noun = await screen.labels(), screen.access.kinds, screen.access.workspace_noun

    def rows_of(entry: HistoryEntry) -> _Rows:
        who = entry.time.ToDatetime(), entry.actor, _how(entry), entry.action
        everyone = f"every {noun}" if entry.workspace == "*" else f"the whole {noun}"
        for change in ("removed", "added"):
            lists = (getattr(entry, change + part) for part in ("", "_types", "_subjects"))
            for line, type_name, subject in zip(*lists, strict=True):
                yield (
                    *who,
                    change,
                    _words.event(line, type_name, change == "added", labels, kinds),
                    line,
                    known_as(entry.actor_profile),
                    known_as(subject.profile),
                    subject.user or subject.invited_email or everyone,
                    subject.key_id or subject.app,
                    *_names(subject),
                )

    def rows(page: Any) -> _Rows:
        return (row for entry in page.entries for row in rows_of(entry))

    request = screen.request("ListHistory", **Filters(screen).of_changes(), page_size=MAX_PAGE_SIZE)
    return await _download("changes.csv", _CHANGE_COLUMNS, pages(screen.admin.send, request), rows)


def _how(entry: HistoryEntry) -> str:
    how, name = _words.author(entry), entry.actor_credential_name
    return (
        f"{how}, {'named' if entry.actor_key_id else 'which calls itself'} {name}" if name else how
    )


def _names(one: LoggedDecision | HistorySubject) -> tuple[str, str]:
    """An app's name has a column of its own, since it is only the app's claim."""
    return (one.credential_name, "") if one.key_id else ("", one.credential_name)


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
