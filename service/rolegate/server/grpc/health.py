"""The standard gRPC health service."""

import asyncio
from collections.abc import Sequence
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from rolegate.app.application import POLICY_SERVICE
from rolegate.app.monitor import PATIENCE, Monitor
from rolegate.server.grpc.dispatcher import Context

_LIVENESS = "liveness"


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, monitor: Monitor, services: Sequence[str]) -> None:
        super().__init__()
        self._monitor = monitor
        self._services = services
        self._draining = False
        monitor.listeners.append(self._update)

    async def Check(self, request: HealthCheckRequest, context: Context) -> Any:
        """Reads the store again, so that the answer agrees with what a call would get now."""
        if request.service == _LIVENESS:
            return HealthCheckResponse(status="SERVING")
        left = context.time_remaining()
        only_policy = request.service == POLICY_SERVICE.full_name
        try:
            async with asyncio.timeout(min(PATIENCE, (left or PATIENCE) * 0.8)):
                await (self._monitor.poll_policy() if only_policy else self._monitor.poll())
        except TimeoutError:
            return HealthCheckResponse(status="NOT_SERVING")
        return await super().Check(request, context)

    async def drain(self) -> None:
        """Reports NOT_SERVING, except for liveness, which `enter_graceful_shutdown` would fail."""
        self._draining = True
        await self._update()

    async def _update(self) -> None:
        await self.set(_LIVENESS, HealthCheckResponse.SERVING)  # for Watch
        outages = self._monitor.outages
        for service in ("", *self._services):
            # With rules in files, PolicyService can check plain users without the database.
            needs = ["policy"] if service == POLICY_SERVICE.full_name else outages
            down = self._draining or any(outages[need] for need in needs)
            await self.set(
                service, HealthCheckResponse.NOT_SERVING if down else HealthCheckResponse.SERVING
            )
