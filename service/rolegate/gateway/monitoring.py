"""The gateway's /healthz, /readyz and /metrics."""

import asyncio

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.embedded.runtime import Runtime
from rolegate.gateway.admission import admission_refusal
from rolegate.mcp._failures import ThrottledLog
from rolegate.mcp._tokens import KEY_PREFIX
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.transport.web import scrape
from rolegate.server.telemetry import metrics as service

_READY_WITHIN = 3.0  # seconds


class Monitoring:
    """`runtime` is that of the gateway's own engine, if it has one. For `local`, see `scrape`."""

    def __init__(self, client: AccountClient, runtime: Runtime | None, *, local: bool) -> None:
        self.token: str | None = None  # for /metrics
        self.of_proxy = Metrics()
        self.of_engine = None
        if runtime:
            self.of_engine, checks = service.Metrics(), runtime.application.checks
            self.of_engine.follow(runtime.application)
            checks.observers = [*checks.observers, self.of_engine.count]
            prometheus.REGISTRY.unregister(prometheus.PROCESS_COLLECTOR)  # the proxy's has it
        self._client, self._local, self._log = client, local, ThrottledLog()
        self.routes = [
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._metrics),
        ]

    async def _health(self, request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _readiness(self, request: Request) -> Response:
        """Asks what any request does, which needs the policy, the database and the right token."""
        try:
            async with asyncio.timeout(_READY_WITHIN):
                await self._client.who_am_i(Caller(token=f"{KEY_PREFIX}readiness"))
                await admission_refusal(self._client, "readiness", "readiness")
        except (RolegateError, TimeoutError) as error:
            self._log.warn("ready", f"not ready: {str(error) or 'a decision took too long'}")
            return PlainTextResponse("Nothing can be decided now. The log says why.\n", 503)
        return PlainTextResponse("ready\n")

    async def _metrics(self, request: Request) -> Response:
        response = await scrape(
            self.of_proxy, self.token, self._local, request, setting="metrics_token"
        )
        if response.status_code == 200 and self.of_engine:
            self.of_engine.publish()
            text = bytes(response.body) + prometheus.generate_latest()
            return Response(text, media_type=response.media_type)
        return response
