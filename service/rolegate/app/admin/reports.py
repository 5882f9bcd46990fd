"""The RPCs that report on the service: its status, its history and its logged decisions."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import takewhile
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.analysis.subjects import entries_of
from rolegate.app import messages
from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.app.logs.common import logged_name, masked
from rolegate.app.logs.database_log import DatabaseLog
from rolegate.app.messages import ACCESS_NUMBERS, KIND_NUMBERS
from rolegate.app.monitor import Monitor
from rolegate.app.paging import BadPageToken, Page
from rolegate.model import events, limits, names, plain_events
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.objects import ADDRESS
from rolegate.store.sql import decision_reader, history, history_search
from rolegate.store.sql.database import Database
from rolegate.store.sql.decision_reader import Answer, Calls, LoggedCall, Position, Search
from rolegate.store.sql.decisions import ALLOWED, Gap, storable
from rolegate.store.sql.history_search import Described, Query
from rolegate.v1 import admin_pb2
from rolegate.v1 import decisions_pb2 as pb

_T = TypeVar("_T")
_AboutDecisions = pb.ListDecisionsRequest | pb.SummarizeDecisionsRequest

_NOT_KEPT = "no decisions are kept; serve with --decision-log database to keep them"
_END_OF_TIME = 10**18
_MOST_INTERVALS, _MOST_PROBLEMS = 1000, 1000
_LONGEST_LOGGED = limits.NAME * len(r"\udfff")  # a name with every character escaped
_TOKEN = re.compile(r"([0-9]{1,18}) ([0-9]{1,18})").fullmatch


@dataclass
class Reports:
    _gate: Gate
    _database: Database | None
    _monitor: Monitor
    _own_log: DatabaseLog | None  # set if this process writes its own decisions to the database

    async def ListHistory(
        self, request: admin_pb2.ListHistoryRequest, context: CallContext
    ) -> admin_pb2.ListHistoryResponse:
        workspace = request.workspace and names.workspace_or_any(request.workspace)
        user, page = request.user and names.user(request.user), Page(request)
        if page.after and not (page.after.isdecimal() and len(page.after) <= 18):
            raise BadPageToken
        before = int(page.after) if page.after else None
        since = _read_time(request.since, "since")
        text, delegated = _read_text(request), request.HasField("on_behalf_of")
        words = partial(events.words, redacted=delegated)
        if request.plain_words:
            labels = (await self._gate.policy(request, context, "audit")).catalog.permissions
            words = partial(plain_events.words, labels=labels, redacted=delegated)

        def message(one: Described) -> admin_pb2.HistoryEntry:
            subjects = one if request.with_subjects else None
            return _entry_message(one.entry, words, delegated, subjects)

        def first_page(connection: Any) -> admin_pb2.ListHistoryResponse:
            every = history.read(connection, workspace, user, before, request.include_former)
            entries = takewhile(lambda entry: round(entry.time.timestamp() * 10**6) >= since, every)
            later: Iterable[admin_pb2.HistoryEntry]
            horizon = None
            if text:
                query = Query(workspace, text, words, hides_operators=delegated)
                matches, horizon = history_search.search(connection, entries, query, page.fetch)
                later = map(message, matches)
            elif request.with_subjects:
                later = map(message, history_search.describe(connection, entries))
            else:
                later = (_entry_message(entry, words, delegated) for entry in entries)
            found, token = page.fill(later, lambda entry: str(entry.id))
            token = token or (page.token(str(horizon)) if horizon else "")
            return admin_pb2.ListHistoryResponse(entries=found, next_page_token=token)

        async def read() -> admin_pb2.ListHistoryResponse:
            if self._database is None:
                return admin_pb2.ListHistoryResponse()
            return await self._database.read(first_page)

        return await self._gate.read(request, context, "audit", read)

    async def GetStatus(
        self, _: admin_pb2.GetStatusRequest, __: CallContext
    ) -> admin_pb2.GetStatusResponse:
        monitor = self._monitor
        await asyncio.gather(monitor.follow_policy(), monitor.poll_database())
        status = admin_pb2.GetStatusResponse(
            version=version("rolegate"),
            rules=self._gate.source.kind,
            source=self._gate.source.name,
            outage=monitor.outages["policy"] or monitor.outages["database"],
            error_count=monitor.error_count,
            problems=(admin_pb2.Problem(**asdict(p)) for p in monitor.problems[:_MOST_PROBLEMS]),
            blocked=await monitor.blocked(),
        )
        if policy := monitor.in_force:
            status.revision, status.rule_count = policy.revision, policy.rule_count()
            status.workspace_count = sum(bool(one.rule_count) for one in policy.workspaces.values())
            status.tool_count = len(policy.catalog.tools)
            for (kind, name), entry in entries_of(policy.catalog):
                if entry.disabled:
                    status.disabled.add(name=name, kind=KIND_NUMBERS[kind], reason=entry.disabled)
        return status

    async def ListDecisions(
        self, request: pb.ListDecisionsRequest, context: CallContext
    ) -> pb.ListDecisionsResponse:
        page = Page(request)
        search = _read_search(request, page)
        if self._own_log and not page.after:
            await self._own_log.flush()
        # A page can hold a megabyte of JSON, and checks must not wait while that is parsed.
        show = partial(_page_message, search=search, page=page)
        query = partial(decision_reader.list_calls, search=search, limit=page.fetch, consume=show)
        response, retention_days, _ = await self._read(request, context, query)
        response.recording, response.retention_days = bool(self._own_log), retention_days
        return response

    async def SummarizeDecisions(
        self, request: pb.SummarizeDecisionsRequest, context: CallContext
    ) -> pb.SummarizeDecisionsResponse:
        if not (request.HasField("since") and request.interval_seconds > 0):
            raise Malformed("since and a positive interval_seconds are required")
        if not 1 <= request.interval_count <= _MOST_INTERVALS:
            raise Malformed(f"interval_count must be from 1 to {_MOST_INTERVALS:,}")
        since, interval = _read_time(request.since, "since"), request.interval_seconds * 10**6
        names.workspace(request.workspace)  # it is required here
        search = _read_filters(request, since, Position(since + interval * request.interval_count))
        if self._own_log:
            await self._own_log.flush()
        query = partial(decision_reader.summarize, search=search, interval=interval)
        summary, retention_days, _ = await self._read(request, context, query)
        response = pb.SummarizeDecisionsResponse(
            gaps=_gap_messages(summary.gaps, search),
            recording=bool(self._own_log),
            retention_days=retention_days,
        )
        for allowed, refused in summary.intervals:
            response.intervals.add(allowed=allowed, refused=refused)
        for count, latest in summary.refusals:
            response.refusals.add(count=count, latest=_call_message(latest))
        if summary.counted_since is not None:
            response.counted_since.FromMicroseconds(summary.counted_since)
        return response

    async def _read(
        self,
        request: _AboutDecisions,
        context: CallContext,
        query: Callable[[Database], Awaitable[Answer[_T]]],
    ) -> Answer[_T]:
        """Raises FailedPrecondition if no log is kept, since an empty answer would hide that."""

        async def run() -> Answer[_T] | None:
            return await query(self._database) if self._database else None

        answer = await self._gate.read(request, context, "audit", run)
        if answer is None or (answer.log_is_empty and not (self._own_log or answer.retention_days)):
            raise FailedPrecondition(_NOT_KEPT)
        return answer


def _entry_message(
    entry: history.Entry,
    words: Callable[[events.Event], str],
    delegated: bool,
    described: Described | None = None,
) -> admin_pb2.HistoryEntry:
    """A workspace's admins are not shown who applied a policy, or an app's whole allowlist."""
    message = admin_pb2.HistoryEntry(
        id=entry.id,
        time=messages.time_message(entry.time),
        revision=entry.revision,
        caller=entry.caller,
        actor="" if delegated and entry.workspace == names.ANY else entry.actor,
        action=entry.action,
        workspace=entry.workspace,
        user=entry.user,
        added=map(words, entry.added),
        removed=map(words, entry.removed),
        added_types=map(events.type_name, entry.added),
        removed_types=map(events.type_name, entry.removed),
        on_behalf=entry.on_behalf,
        actor_key_id=entry.actor_key_id,
        actor_app=entry.actor_app,
    )
    if described:
        message.actor_credential_name = described.actor.credential_name
        for subject in described.added:
            message.added_subjects.add(**subject._asdict())
        for subject in described.removed:
            message.removed_subjects.add(**subject._asdict())
    return message


def _read_search(request: pb.ListDecisionsRequest, page: Page) -> Search:
    since = _read_time(request.since, "since")
    until = _read_time(request.until, "until") if request.HasField("until") else _END_OF_TIME
    if since > until:
        raise Malformed("since is later than until")
    before = Position(until)
    if page.after:
        if not (token := _TOKEN(page.after)):
            raise BadPageToken
        before = min(before, Position(int(token[1]), int(token[2])))
    return replace(
        _read_filters(request, since, before),
        call_id=request.call_id and messages.call_id_of(request.call_id),
        refused=request.refused or request.HasField("refusal"),
        include_former=request.include_former,
    )


def _read_filters(request: _AboutDecisions, since: int, before: Position) -> Search:
    refusal = None
    if request.HasField("refusal"):
        if len(request.refusal.tool) > _LONGEST_LOGGED:
            raise Malformed(f"refusal.tool is over the limit of {_LONGEST_LOGGED:,} characters")
        if (code := names.name(request.refusal.code, "refusal.code")) == ALLOWED:
            raise Malformed(f'refusal.code may not be "{ALLOWED}"')
        refusal = code, storable(request.refusal.tool)
    return Search(
        since=since,
        before=before,
        workspace=request.workspace and names.workspace(request.workspace),
        user_id=request.user and names.user(request.user),
        key_id=request.key_id and names.name(request.key_id, "key_id"),
        app=request.app and names.name(request.app, "app"),
        name=_as_logged(request.tool),
        refusal=refusal,
        text=_read_text(request),
        delegated=request.HasField("on_behalf_of"),
    )


def _read_text(request: _AboutDecisions | admin_pb2.ListHistoryRequest) -> str:
    if request.search and not request.workspace:
        raise Malformed("search needs a workspace, since each has its own names")
    return names.label(request.search, "search")


def _as_logged(tool: str) -> str:
    return storable(masked(logged_name(tool)))


def _read_time(time: Timestamp, field: str) -> int:
    try:
        return time.ToMicroseconds()
    except ValueError:
        raise Malformed(f"{field} is not a valid time") from None


def _page_message(found: Calls, search: Search, page: Page) -> pb.ListDecisionsResponse:
    listed, _ = page.fill(map(_call_message, found.calls), lambda _: "")
    is_full = len(listed) < len(found.calls)
    end = found.calls[len(listed) - 1].position if is_full else found.horizon
    gaps = (gap for gap in found.gaps if end is None or gap.end_us >= end.time_us)
    return pb.ListDecisionsResponse(
        decisions=listed,
        gaps=_gap_messages(gaps, search),
        next_page_token=page.token(f"{end.time_us} {end.serial}") if end else "",
    )


def _gap_messages(gaps: Iterable[Gap], search: Search) -> Iterator[pb.DecisionGap]:
    for gap in gaps:
        # The count covers all workspaces, so one workspace's admins are not shown it.
        message = pb.DecisionGap(count=0 if search.delegated else gap.lost)
        message.start_time.FromMicroseconds(gap.start_us)
        message.end_time.FromMicroseconds(gap.end_us)
        yield message


def _call_message(call: LoggedCall) -> pb.LoggedDecision:
    """An allowed call shows the objects of all its checks, and the first that a check refused."""
    allowed = call.code == ALLOWED
    checks = [json.loads(details) for details in call.check_details] if allowed else []
    details = json.loads(call.details or "{}")
    if refused := [check for check in checks if "objects" not in check]:
        details = refused[0] | details
    message = pb.LoggedDecision(
        workspace=call.workspace,
        user=call.user,
        key_id=call.key_id,
        app=call.app,
        credential_name=call.credential_name,
        kind=KIND_NUMBERS[details.get("section", "tool")],
        tool=call.name,
        allowed=allowed,
        code="" if allowed else call.code,
        object_kind=ADDRESS if "address" in details else details.get("kind", ""),
        object=storable(details.get("address") or details.get("object", "")),
        call_id=call.call_id,
        confirmed="confirmed" in details,
        audit_only="enforced" in details,
        revision=call.revision,
    )
    message.time.FromMicroseconds(call.position.time_us)
    if needed := details.get("needed"):
        message.access, message.argument = ACCESS_NUMBERS[needed[0]], storable("".join(needed[1:]))
    message.argument = message.argument or storable(details.get("argument", ""))
    lists = [check.get("objects", ()) for check in checks or [details]]
    message.objects_omitted = None in lists
    for kind, value, access in dict.fromkeys(tuple(use) for some in lists for use in some or ()):
        message.objects.add(kind=kind, object=storable(value), access=ACCESS_NUMBERS[access])
    return message
