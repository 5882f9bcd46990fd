"""Serves SCIM at /w/WORKSPACE/scim/v2, from the gateway's own engine."""

import asyncio
import re
from collections.abc import Awaitable
from functools import partial

from starlette.types import Scope

from rolegate.app.scim.endpoint import ScimError, error_response
from rolegate.client import Unavailable
from rolegate.common.brake import COUNTED
from rolegate.embedded.runtime import Runtime
from rolegate.gateway.endpoints import workspace_path
from rolegate.model.errors import Outage
from rolegate.server.http import Message, Receive, ScimRoute, Send, send_scim
from rolegate.server.telemetry.metrics import Metrics

SCIM_PATH = re.compile(rb"/w/([^/]+)/scim/v2(/.*)?")
_ELSEWHERE = (
    "this gateway asks a service, which serves SCIM itself: use /WORKSPACE/scim/v2 at the address "
    "of `rolegate serve --http`"
)


class Scim:
    """`runtime` is None if the gateway asks a service."""

    def __init__(self, url: str, runtime: Runtime | None, metrics: Metrics | None) -> None:
        self._url = url
        self._engine = (runtime, ScimRoute(runtime.application, metrics)) if runtime else None

    async def serve(
        self, path: re.Match[bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._engine is None:
            await send_scim(error_response(ScimError(501, "", _ELSEWHERE)), send)
            return
        (runtime, route), loop = self._engine, asyncio.get_running_loop()

        async def receive_here() -> Message:
            return await receive()

        def receive_there() -> Awaitable[Message]:  # the engine has a thread and a loop of its own
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(receive_here(), loop))

        answer = partial(route.answer, scope, receive_there, self._base_url, *path.groups(b""))
        try:
            response = await asyncio.wrap_future(runtime.submit("Scim", answer))
        except Unavailable as error:
            response = error_response(Outage(str(error)))
        if response.status != 401:  # a workspace's SCIM client has limits of its own
            scope[COUNTED] = True
        await send_scim(response, send)

    def _base_url(self, workspace: str) -> str:
        return self._url + workspace_path(workspace)
