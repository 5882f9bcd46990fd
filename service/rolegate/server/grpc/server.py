"""The gRPC server: its options, TLS and listeners, its two streams, and the health service."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from time import perf_counter
from typing import Any, TypeVar

import grpc
from grpc.aio import EOF
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from rolegate.app.application import POLICY_SERVICE, Application
from rolegate.app.monitor import PATIENCE, Monitor
from rolegate.common.acceptor import REQUEST_SECONDS, allow_open_files
from rolegate.model import limits
from rolegate.model.errors import Error, Exhausted, Outage
from rolegate.server.grpc.dispatcher import LEVELS, Context, Dispatcher, NewerFrontEnds
from rolegate.server.listeners import Certificates, Listener
from rolegate.server.settings import Settings
from rolegate.server.tokens import Level
from rolegate.v1.policy_pb2 import BatchCheckInvokeRequest

_T = TypeVar("_T")
_Task = asyncio.Task[Any] | None

OPTIONS = (
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # Calls beyond this wait at their own client, so one connection cannot queue ahead of the rest.
    ("grpc.max_concurrent_streams", 128),
    # With this on, answered calls count until Python frees them, which refuses innocent clients.
    ("grpc.http.overload_protection", 0),
    # By default gRPC cancels calls at random, health checks too, once 1,000 wait to be started.
    ("grpc.server.max_pending_requests", 32_768),
    ("grpc.server.max_pending_requests_hard_limit", 32_768),
    # See client/channel.py. A dead client holds up nobody, so this end is more patient.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A client that keeps pinging more often than this is sent away. Ours ping every 5 s.
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    ("grpc.server_handshake_timeout_ms", round(REQUEST_SECONDS * 1000)),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
)

MOST_STREAMS = 2000
_LIVENESS = "liveness"


class GrpcServer:
    def __init__(
        self, application: Application, dispatcher: Dispatcher, settings: Settings
    ) -> None:
        # Only workers share a port. Otherwise a server with another policy could join it unnoticed.
        options = [*OPTIONS, ("grpc.so_reuseport", settings.workers > 1)]
        # The other descriptors are for HTTP, the database and the policy's files.
        options.append(("grpc.max_allowed_incoming_connections", allow_open_files() // 2))
        if max_age := settings.max_connection_age:
            # No grace period is set, so an old connection stays open until its calls have ended.
            options.append(("grpc.max_connection_age_ms", ceil(max_age * 1000)))
        self._server = grpc.aio.server(options=options)
        streams = self._streams = Streams(application, dispatcher)
        streamers = {"StreamCheckInvoke": streams.check, "WatchPolicy": streams.watch}
        self._server.add_generic_rpc_handlers([dispatcher.handler(s, streamers) for s in LEVELS])
        names = [service.full_name for service in LEVELS]
        self._health = Health(application.monitor, names)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self._server.add_generic_rpc_handlers([NewerFrontEnds()])

    def listen(self, listener: Listener, certificates: Certificates | None) -> Listener:
        """Returns the listener with the port that it got."""
        try:
            if certificates is None or listener.path:
                port = self._server.add_insecure_port(str(listener))
            else:
                port = self._server.add_secure_port(str(listener), _credentials(certificates))
        except RuntimeError:
            raise Error(f"cannot listen on {listener}") from None
        return listener if listener.path else replace(listener, port=port)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._health.drain()
        self._streams.stop()
        await self._server.stop(grace)


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    """Returns credentials that follow renewals. Each listener needs its own."""
    served = certificates.pem

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = served.key, served.cert
        return grpc.ssl_server_certificate_configuration([pair], served.client_ca)

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake."""
        nonlocal served
        before, served = served, certificates.pem
        return None if served is before else configuration()

    return grpc.dynamic_ssl_server_credentials(
        configuration(),
        renewed,  # type: ignore[arg-type]  # the stubs forget None
        require_client_authentication=served.client_ca is not None,
    )


class Streams:
    """Serves PolicyService's two streams, limits their number, and ends them at shutdown."""

    def __init__(self, application: Application, dispatcher: Dispatcher) -> None:
        self._check_batch = application.handler(POLICY_SERVICE.methods_by_name["BatchCheckInvoke"])
        self._feed = application.feed
        self._admit = dispatcher.admit
        self._time_message = dispatcher.timer("StreamCheckInvoke")
        self._open = 0
        self._idle: set[_Task] = set()
        self._stopping = False

    async def check(self, context: Context) -> None:
        """Answers one message at a time, so a client that stops reading cannot pile up answers."""
        with self._stream() as task:
            while (message := await self._wait(task, context.read)) is not EOF:
                started = perf_counter()
                call = self._admit(context, Level.FRONTEND)
                batch = BatchCheckInvokeRequest.FromString(message)
                response = await self._check_batch(batch, call)
                if self._time_message:
                    self._time_message(perf_counter() - started)
                await context.write(response)

    async def watch(self, context: Context) -> None:
        with self._stream() as task, self._feed.watch() as watcher:
            while True:
                change = await self._wait(task, watcher.next)
                self._admit(context, Level.FRONTEND)
                await context.write(change)

    def stop(self) -> None:
        """Ends each stream once it has answered what it has read."""
        self._stopping = True
        for task in filter(None, self._idle):
            task.cancel()

    @contextmanager
    def _stream(self) -> Iterator[_Task]:
        """Counts an open stream, and yields the task that serves it."""
        if self._open >= MOST_STREAMS:
            raise Exhausted(f"the service is at its limit of {MOST_STREAMS:,} open streams")
        self._open += 1
        try:
            yield asyncio.current_task()
        finally:
            self._open -= 1

    async def _wait(self, task: _Task, wait: Callable[[], Awaitable[_T]]) -> _T:
        """Waits in a way that `stop` interrupts, since an idle stream would keep the server up."""
        self._idle.add(task)
        try:
            if not self._stopping:
                return await wait()
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        finally:
            self._idle.discard(task)
        raise Outage("the service is stopping")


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
        seconds = min(PATIENCE, (context.time_remaining() or PATIENCE) * 0.8)
        if not await self._monitor.poll(seconds):
            return HealthCheckResponse(status="NOT_SERVING")
        return await super().Check(request, context)

    async def drain(self) -> None:
        """Reports NOT_SERVING, except for liveness, which `enter_graceful_shutdown` would fail."""
        self._draining = True
        await self._update()

    async def _update(self) -> None:
        await self.set(_LIVENESS, HealthCheckResponse.SERVING)  # for Watch
        down = self._draining or self._monitor.outages["policy"]
        status = HealthCheckResponse.NOT_SERVING if down else HealthCheckResponse.SERVING
        for service in ("", *self._services):
            await self.set(service, status)
