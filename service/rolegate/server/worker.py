"""One serving process: puts the parts together, serves until told to stop, and stops gracefully."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from importlib import import_module
from multiprocessing import parent_process
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog

from rolegate.app.application import Application
from rolegate.app.logs.stray_output import finish_children_output
from rolegate.app.webhook import WebhookSender
from rolegate.common.interpreter import tune_for_serving
from rolegate.common.signals import stop_on_signals
from rolegate.decision.policy import Policy
from rolegate.server.grpc.dispatcher import Dispatcher
from rolegate.server.grpc.server import GrpcServer
from rolegate.server.listeners import Listener, Pem
from rolegate.server.settings import Settings
from rolegate.server.telemetry.logs import standard_error
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level, stored_admin_token

GRACE = 10.0  # seconds for calls in flight to finish at shutdown

log = structlog.get_logger()


class Ready(NamedTuple):
    listeners: tuple[Listener, ...]
    http: Listener | None
    example_member: tuple[str, str] | None  # a user and workspace, for the printed example


class WorkerGroup(NamedTuple):
    """What a worker shares with the others."""

    folder: Path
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
    tracing = None
    if settings.otel:
        from rolegate.server.telemetry.tracing import Tracing

        tracing = Tracing()
    own = settings.state, settings.policies, settings.tls_key, settings.tls_client_ca
    webhook = settings.webhook and WebhookSender(settings.webhook, log)
    application = Application(
        settings.policies if settings.rules == "files" else None,
        settings.database,
        log,
        last_good=group.folder / "good.json" if group else None,
        observers=[metrics.record] if metrics else [],
        tracer=tracing,
        decision_log=settings.decision_log,
        own_files=[path for path in own if path],
        on_waiting=webhook.send if webhook else None,
    )
    if metrics:
        metrics.follow(application)
    dispatcher = Dispatcher(application, tokens, settings.policy_is_open, metrics, settings.otel)
    server = GrpcServer(application, dispatcher, settings)
    web = None
    if settings.http:
        from rolegate.common.http_server import HttpServer
        from rolegate.server.http import Routes

        routes = Routes(application, tokens, settings, metrics)
        tls = (lambda: certificates.context) if certificates else None
        web = HttpServer(routes, tls, settings.max_connection_age)

    async def reload_secrets() -> None:
        """Lets tokens and TLS files be rotated without a restart."""
        if faults := tokens.reload():
            log.error("caller tokens refused", causes=faults)
        if certificates and certificates.follow(lambda e: log.error("TLS files refused", cause=e)):
            log.info("TLS files renewed")

    await application.start(reload_secrets)
    tune_for_serving()

    listeners = tuple(server.listen(listener, certificates) for listener in settings.listeners)
    stop_on_signals(stop)
    if supervisor := group and parent_process():
        loop.add_reader(supervisor.sentinel, stop.set)  # readable once the supervisor is gone
    await server.start()
    http = None
    if web and settings.http:
        web.start(bound := settings.http.bind(shared=settings.workers > 1))
        http = replace(settings.http, port=bound.getsockname()[1])
    announce(Ready(listeners, http, _example_member(application.monitor.in_force)))

    await stop.wait()
    if supervisor:
        loop.remove_reader(supervisor.sentinel)
    log.info("stopping")
    application.stop()
    await asyncio.gather(*(transport.stop(GRACE) for transport in (server, web) if transport))
    await application.finish()
    if webhook:
        webhook.close()
    if tracing:
        tracing.close()
    if application.decision_log:
        application.decision_log.close()


def run_then_exit(
    serving: Coroutine[None, None, None], loop: asyncio.AbstractEventLoop | None = None
) -> NoReturn:
    """Runs the coroutine, and then exits without waiting for threads.

    An ordinary exit would wait for ever on a thread that is stuck on a hung database.
    """
    try:
        (loop or asyncio.new_event_loop()).run_until_complete(serving)
    finally:
        finish_children_output()
        standard_error().finish()
    os._exit(0)


def _example_member(policy: Policy | None) -> tuple[str, str] | None:
    workspaces = policy.workspaces.values() if policy else ()
    members = ((u, w.name) for w in workspaces for u, p in w.people.items() if p.roles)
    return next(members, None)
