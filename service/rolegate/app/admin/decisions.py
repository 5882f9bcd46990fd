"""The RPC that lists the decisions that were kept."""

import json
import re
from time import time_ns
from typing import Any

import sqlalchemy as sa
from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.app.admin.base import AdminBase
from rolegate.app.context import CallContext
from rolegate.app.logs.database_log import DatabaseLog
from rolegate.app.logs.entries import logged_name, masked
from rolegate.app.messages import KIND_NUMBERS, object_message
from rolegate.app.paging import BAD_TOKEN, Page
from rolegate.app.requests import call_id_of
from rolegate.model import names
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.store.sql import decision_search
from rolegate.store.sql.decision_search import Position, Search
from rolegate.store.sql.decisions import ALLOWED, retention, storable
from rolegate.store.sql.workspace_starts import start_of
from rolegate.v1 import decisions_pb2 as pb

_NOT_KEPT = "no decisions are kept; serve with --decision-log database to keep them"
_END_OF_TIME = 10**18
_TOKEN = re.compile(r"([0-9]{1,18}) ([0-9]{1,18})").fullmatch


class Decisions(AdminBase):
    database_log: DatabaseLog | None = None  # this process's own

    async def ListDecisions(
        self, request: pb.ListDecisionsRequest, context: CallContext
    ) -> pb.ListDecisionsResponse:
        page = Page(request)
        search = _read_search(request, page)
        if self.database_log and not page.after:
            await self.database_log.catch_up()
        recording = self.database_log is not None
        response = await self._read(
            request, context, "audit", lambda c: _answer(c, search, page, recording)
        )
        if response is None:
            raise FailedPrecondition(_NOT_KEPT)
        return response


def _read_search(request: pb.ListDecisionsRequest, page: Page) -> Search:
    since = _read_time(request.since, "since")
    until = _read_time(request.until, "until") if request.HasField("until") else _END_OF_TIME
    if since > until:
        raise Malformed("since is later than until")
    before = Position(until)
    if page.after:
        if not (token := _TOKEN(page.after)):
            raise Malformed(BAD_TOKEN)
        before = min(before, Position(int(token[1]), int(token[2])))
    return Search(
        since=since,
        before=before,
        workspace=request.workspace and names.workspace(request.workspace),
        user_id=request.user and names.user(request.user),
        key_id=request.key_id and names.name(request.key_id, "key_id"),
        app=request.app and names.name(request.app, "app"),
        name=storable(masked(logged_name(request.tool))),
        call_id=request.call_id and call_id_of(request.call_id),
        refused=request.refused,
        include_former=request.include_former,
        delegated=request.HasField("on_behalf_of"),
    )


def _read_time(time: Timestamp, field: str) -> int:
    try:
        return time.ToMicroseconds()
    except ValueError:
        raise Malformed(f"{field} is not a valid time") from None


def _answer(
    connection: sa.Connection, search: Search, page: Page, recording: bool
) -> pb.ListDecisionsResponse | None:
    """None if nothing is kept, which an empty page would hide."""
    days = retention(connection, time_ns() // 1000)
    if not (recording or days) and decision_search.is_empty(connection):
        return None
    hides_former = search.workspace and not search.include_former
    start = start_of(connection, search.workspace) if hides_former else None
    fetched, end = decision_search.find(connection, search, start, page.fetch)
    found, _ = page.fill((_message(row, search.delegated) for row in fetched), lambda _: "")
    if len(found) < len(fetched):
        last = fetched[len(found) - 1]
        end = Position(last.time_us, last.serial)
    response = pb.ListDecisionsResponse(decisions=found, recording=recording, retention_days=days)
    if end:
        response.next_page_token = page.token(f"{end.time_us} {end.serial}")
    oldest = end.time_us if end else search.since
    for gap in decision_search.gaps_within(connection, oldest, search.before.time_us, start):
        message = response.gaps.add(count=0 if search.delegated else gap.lost)
        message.start_time.FromMicroseconds(gap.start_us)
        message.end_time.FromMicroseconds(gap.end_us)
    return response


def _message(row: sa.Row[Any], delegated: bool) -> pb.LoggedDecision:
    message, details = pb.LoggedDecision(), json.loads(row.details or "{}")
    message.time.FromMicroseconds(row.time_us)
    message.workspace = row.workspace
    message.user, message.key_id, message.app = decision_search.caller_shown(row, delegated)
    message.kind = KIND_NUMBERS[details.get("section", "tool")]
    message.tool, message.call_id, message.revision = row.name, row.call_id, row.revision
    message.allowed = row.code == ALLOWED
    message.code = "" if message.allowed else row.code
    message.object_kind = ADDRESS if "address" in details else details.get("kind", "")
    message.object = storable(details.get("address") or details.get("object", ""))
    message.objects_omitted = details.get("objects", ()) is None
    for kind, value, access in details.get("objects") or ():
        message.objects.append(object_message(ObjectAccess(kind, storable(value), access)))
    message.confirmed = "confirmed" in details
    message.audit_only = "enforced" in details
    return message
