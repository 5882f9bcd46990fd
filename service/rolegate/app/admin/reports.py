"""The history and the status."""

import asyncio
from dataclasses import asdict
from importlib.metadata import version

from rolegate.app.admin.base import AdminBase
from rolegate.app.admin.switches import disabled_in
from rolegate.app.context import CallContext
from rolegate.app.paging import BAD_TOKEN, Page
from rolegate.model import names
from rolegate.model.errors import Malformed
from rolegate.model.problems import errors_in
from rolegate.store.sql import history
from rolegate.v1 import admin_pb2 as pb

_MOST_PROBLEMS = 1000


class Reports(AdminBase):
    async def ListHistory(
        self, request: pb.ListHistoryRequest, context: CallContext
    ) -> pb.ListHistoryResponse:
        workspace = request.workspace and names.workspace_or_any(request.workspace)
        user, page = request.user and names.user(request.user), Page(request)
        if page.after and not (page.after.isdecimal() and len(page.after) <= 18):
            raise Malformed(BAD_TOKEN)
        before = int(page.after) if page.after else None
        rows = await self._read(
            request,
            context,
            "audit",
            lambda c: history.entries(c, workspace, user, before, page.fetch),
        )
        found, token = page.cut(rows or (), lambda row: str(row.id))
        response = pb.ListHistoryResponse(next_page_token=token)
        for row in found:
            columns = row._asdict()
            response.entries.add(user=columns.pop("user_id"), **columns)
        return response

    async def GetStatus(self, _: pb.GetStatusRequest, __: CallContext) -> pb.GetStatusResponse:
        monitor = self._monitor
        await asyncio.gather(monitor.follow_policy(), monitor.look_at_database())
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
            status.disabled.extend(disabled_in(policy.catalog))
        return status
