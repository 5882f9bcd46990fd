"""Reads the past for WhoCan, and keeps it between the pages of one answer."""

import asyncio
from collections.abc import Callable
from datetime import UTC
from functools import partial
from typing import NamedTuple

from rolegate.analysis.past import Past, Period
from rolegate.analysis.who_can import Question
from rolegate.analysis.who_could import PastSearch
from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.model.errors import Malformed
from rolegate.store.concurrency import Threads
from rolegate.store.people.source import DirectorySource
from rolegate.store.sql import as_of
from rolegate.store.sql.database import Database
from rolegate.v1 import analysis_pb2 as pb

_KEPT_SECONDS = 60
_MOST_KEPT = 8  # workspaces, each with one search


class _Kept(NamedTuple):
    key: object  # what was asked, and how far the history then went
    search: PastSearch
    timer: asyncio.TimerHandle


class PastQuestions:
    """A first page always reads the database. A later one does so if the history has grown, which
    an erasure or the workspace's deletion also makes it do.
    """

    def __init__(self, gate: Gate, database: Database | None) -> None:
        self._gate = gate
        self._database = database
        # A question about a long history can take seconds, which other questions need not wait for.
        # A workspace gets only one of the two threads, so its kept search is never shared.
        self._in_thread = Threads(2, "analysis-of-the-past").run
        self._kept: dict[str, _Kept] = {}

    async def answer(
        self,
        request: pb.WhoCanRequest,
        context: CallContext,
        question: Question,
        page_of: Callable[[PastSearch], pb.WhoCanResponse],
    ) -> pb.WhoCanResponse:
        workspace, period = request.workspace, _read_period(request)
        options = request.include_former, request.HasField("on_behalf_of")
        asked = question, request.time.ToNanoseconds(), request.end_time.ToNanoseconds(), options

        async def find() -> tuple[object, PastSearch]:
            mark = partial(as_of.mark, workspace=workspace)
            key = asked, await self._database.read(mark) if self._database else None
            if request.page_token and (kept := self._kept.get(workspace)) and kept.key == key:
                return key, kept.search
            past, protected = (
                await self._read(request, context, period),
                self._gate.source.protected,
            )
            return key, await self._in_thread(lambda: PastSearch(past, question, protected))

        key, search = await self._gate.read(request, context, "audit", find)
        response = await self._in_thread(lambda: page_of(search))
        is_kept = workspace in self._kept and self._kept[workspace].search is search
        if response.next_page_token and not is_kept:
            self._forget(workspace)
            if len(self._kept) == _MOST_KEPT:
                self._forget(next(iter(self._kept)))
            timer = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._forget, workspace)
            self._kept[workspace] = _Kept(key, search, timer)
        return response

    def _forget(self, workspace: str) -> None:
        if kept := self._kept.pop(workspace, None):
            kept.timer.cancel()

    async def _read(self, request: pb.WhoCanRequest, context: CallContext, period: Period) -> Past:
        source = self._gate.source
        directory = source.directory_state if isinstance(source, DirectorySource) else None
        policy = await self._gate.whole_workspace(request, context, "audit")
        if self._database is None:
            return as_of.from_files(policy, request.workspace, period)
        query = partial(
            as_of.read_past,
            workspace=request.workspace,
            period=period,
            loaded=as_of.Loaded(policy, source.kind == "files", directory),
            former=request.include_former,
            own_only=request.HasField("on_behalf_of"),
        )
        return await self._database.read(query, rules=source.kind != "files", slow=True)


def _read_period(request: pb.WhoCanRequest) -> Period:
    try:
        end = request.end_time.ToDatetime(UTC) if request.HasField("end_time") else None
        return as_of.period_of(request.time.ToDatetime(UTC), end)
    except ValueError:
        raise Malformed("time or end_time is not a valid time") from None
