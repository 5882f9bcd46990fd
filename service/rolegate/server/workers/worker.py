"""One serving process: puts the parts together, serves until told to stop, and stops gracefully."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import structlog

from rolegate.app.application import Application
from rolegate.decision.policy import Policy
from rolegate.model.errors import Error
from rolegate.server.certificates import Certificates, Pem
from rolegate.server.grpc.dispatcher import Dispatcher
from rolegate.server.grpc.server import GrpcServer
from rolegate.server.listeners import Listener
from rolegate.server.settings import Settings
from rolegate.server.telemetry.logs import standard_error
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level, stored_admin_token

if TYPE_CHECKING:
    from rolegate.server.telemetry.tracing import Tracing

GRACE = 10.0  # seconds for calls in flight to finish at shutdown

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Ready:
    listeners: tuple[Listener, ...]
    http: Listener | None
    example_member: tuple[str, str] | None  # a user and workspace, for the printed example


@dataclass(frozen=True, slots=True)
class WorkerGroup:
    """What a worker shares with the others."""

    folder: Path
    listeners: tuple[Listener, ...]
    supervisor: int  # a file descriptor that becomes readable when the supervisor is gone
    last_good_tls: Pem | None


def run_worker(
    settings: Settings, announce: Callable[[Ready], None], group: WorkerGroup | None
) -> NoReturn:
    loop = import_module("uvloop").new_event_loop() if settings.http else None
    run_then_exit(work(settings, announce, group), loop)


async def work(
    settings: Settings, announce: Callable[[Ready], None], group: WorkerGroup | None
) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    certificates = settings.certificates(group.last_good_tls if group else None)
    tokens = CallerTokens({Level.ADMIN: stored_admin_token(settings.state)} | settings.tokens)
    metrics = Metrics() if settings.metrics else None
    tracing = _tracing() if settings.otel else None
    own = settings.state, settings.policies, settings.tls_key, settings.tls_client_ca
    application = Application(
        settings.policies if settings.rules == "files" else None,
        settings.database,
        log,
        last_good=group.folder / "good.json" if group else None,
        observers=[metrics.record] if metrics else [],
        tracer=tracing,
        decision_log=settings.decision_log,
        own_files=[path for path in own if path],
    )
    decision_log = application.decision_log
    if metrics:
        metrics.follow(application.monitor)
    if metrics and decision_log:
        decision_log.count_losses(metrics.unlogged)
    dispatcher = Dispatcher(application, tokens, settings.policy_is_open, metrics, settings.otel)
    server = GrpcServer(application, dispatcher, group is not None, settings.max_connection_age)
    web = None
    if settings.http:
        from rolegate.server.http.routes import Routes
        from rolegate.server.http.server import HttpServer

        routes = Routes(application, tokens, settings, metrics)
        web = HttpServer(routes, certificates, group is not None, settings.max_connection_age)

    await application.start(_SecretFiles(tokens, certificates).reload)
    # The policy is millions of objects with no cycles, and a collection would walk them all.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # While a thread loads the policy, a call waits this long each time that it needs the GIL back.
    sys.setswitchinterval(0.0005)

    wanted = group.listeners if group else settings.listeners
    listeners = tuple(server.listen(listener, certificates) for listener in wanted)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if group:
        loop.add_reader(group.supervisor, stop.set)
    await server.start()
    http = web.start(settings.http) if web and settings.http else None
    announce(Ready(listeners, http, _example_member(application.monitor.in_force)))

    await stop.wait()
    if group:
        loop.remove_reader(group.supervisor)
    log.info("stopping")
    application.stop()
    await asyncio.gather(*(transport.stop(GRACE) for transport in (server, web) if transport))
    await application.finish()
    if tracing:
        tracing.close()
    if decision_log:
        decision_log.close()


def run_then_exit(
    serving: Coroutine[None, None, None], loop: asyncio.AbstractEventLoop | None = None
) -> NoReturn:
    """Runs the coroutine, and then exits without waiting for threads.

    An ordinary exit would wait for ever on a thread that is stuck on a hung database.
    """
    try:
        (loop or asyncio.new_event_loop()).run_until_complete(serving)
    finally:
        standard_error().finish()
    os._exit(0)


class _SecretFiles:
    """Reloads the token files and the TLS files, so that they can be rotated without a restart."""

    def __init__(self, tokens: CallerTokens, certificates: Certificates | None) -> None:
        self._tokens = tokens
        self._certificates = certificates
        self._faults: list[str] = []

    async def reload(self) -> None:
        faults = [str(fault) for fault in self._tokens.reload()]
        if faults and faults != self._faults:
            log.error("caller tokens refused", causes=faults)
        self._faults = faults
        if self._certificates and self._certificates.follow(
            lambda cause: log.error("TLS files refused", cause=cause)
        ):
            log.info("TLS files renewed")


def _tracing() -> "Tracing":
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        raise Error("--otel needs rolegate's `otel` extra: pip install '.[otel]'")
    from rolegate.server.telemetry.tracing import Tracing

    return Tracing()


def _example_member(policy: Policy | None) -> tuple[str, str] | None:
    workspaces = policy.workspaces.values() if policy else ()
    members = ((u, w.name) for w in workspaces for u, p in w.people.items() if p.roles)
    return next(members, None)
