"""ListHistory and GetStatus."""

import asyncio
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version

from rolegate.app.accounts import time_message
from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.app.messages import KIND_NUMBERS
from rolegate.app.monitor import Monitor
from rolegate.app.paging import BAD_TOKEN, Page
from rolegate.model import events, names
from rolegate.model.catalog import KINDS, Catalog
from rolegate.model.errors import Malformed
from rolegate.model.problems import errors_in
from rolegate.store.source import RuleSource
from rolegate.store.sql import history
from rolegate.store.sql.database import Database
from rolegate.v1 import admin_pb2 as pb

_MOST_PROBLEMS = 1000


class Reports:
    def __init__(
        self, source: RuleSource, database: Database | None, gate: Gate, monitor: Monitor
    ) -> None:
        self._source = source
        self._database = database
        self._gate = gate
        self._monitor = monitor

    async def ListHistory(
        self, request: pb.ListHistoryRequest, context: CallContext
    ) -> pb.ListHistoryResponse:
        workspace = request.workspace and names.workspace_or_any(request.workspace)
        user, page = request.user and names.user(request.user), Page(request)
        if page.after and not (page.after.isdecimal() and len(page.after) <= 18):
            raise Malformed(BAD_TOKEN)
        before = int(page.after) if page.after else None
        delegated = request.HasField("on_behalf_of")

        def first_page(entries: Iterator[history.Entry]) -> pb.ListHistoryResponse:
            messages = (_entry_message(entry, delegated) for entry in entries)
            found, token = page.fill(messages, lambda entry: str(entry.id))
            return pb.ListHistoryResponse(entries=found, next_page_token=token)

        async def read() -> pb.ListHistoryResponse:
            if self._database is None:
                return pb.ListHistoryResponse()
            former = request.include_former
            return await history.read(self._database, first_page, workspace, user, before, former)

        return await self._gate.read(request, context, "audit", read)

    async def GetStatus(self, _: pb.GetStatusRequest, __: CallContext) -> pb.GetStatusResponse:
        monitor = self._monitor
        await asyncio.gather(monitor.follow_policy(), monitor.poll_database())
        outage, problems = (
            monitor.outages["policy"] or monitor.outages["database"],
            monitor.problems,
        )
        status = pb.GetStatusResponse(
            version=version("rolegate"),
            rules=self._source.kind,
            source=self._source.name,
            outage=outage,
            blocked="" if monitor.outages["database"] else await monitor.blocked(),
            error_count=len(errors_in(problems)),
            problems=(pb.Problem(**asdict(problem)) for problem in problems[:_MOST_PROBLEMS]),
        )
        if policy := monitor.in_force:
            status.revision, status.rule_count = policy.revision, policy.rule_count()
            status.workspace_count = len(policy.workspaces)
            status.tool_count = len(policy.catalog.tools)
            status.disabled.extend(_disabled_in(policy.catalog))
        return status


def _disabled_in(catalog: Catalog) -> Iterator[pb.DisabledTool]:
    for kind in KINDS:
        for name, entry in catalog.section(kind).items():
            if entry.disabled:
                yield pb.DisabledTool(name=name, kind=KIND_NUMBERS[kind], reason=entry.disabled)


def _entry_message(entry: history.Entry, delegated: bool) -> pb.HistoryEntry:
    """A workspace's admins are not shown who applied a policy, or an app's whole allowlist."""
    return pb.HistoryEntry(
        id=entry.id,
        time=time_message(entry.time),
        revision=entry.revision,
        caller=entry.caller,
        actor="" if delegated and entry.workspace == names.ANY else entry.actor,
        action=entry.action,
        workspace=entry.workspace,
        user=entry.user,
        added=(events.words(event, redacted=delegated) for event in entry.added),
        removed=(events.words(event, redacted=delegated) for event in entry.removed),
        added_types=map(events.type_name, entry.added),
        removed_types=map(events.type_name, entry.removed),
        on_behalf=entry.on_behalf,
        actor_key_id=entry.actor_key_id,
        actor_app=entry.actor_app,
    )
