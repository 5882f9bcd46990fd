"""One serving process: puts the parts together, serves until told to stop, and stops gracefully."""

import asyncio
import gc
import os
import signal
import ssl
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import grpc
import structlog
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolegate.decision.policy import Policy
from rolegate.model import limits
from rolegate.model.errors import Error
from rolegate.server.account_service import AccountService
from rolegate.server.accounts import Accounts
from rolegate.server.admin_service import AdminService
from rolegate.server.changes import ChangeFeed
from rolegate.server.grpc.dispatcher import Gate
from rolegate.server.listeners import Listener
from rolegate.server.monitor import Monitor, repeat
from rolegate.server.oauth_service import OAuthService
from rolegate.server.policy_service import PolicyService
from rolegate.server.settings import Settings
from rolegate.server.telemetry.decision_log import DecisionLog
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level, stored_admin_token
from rolegate.store.files.source import FileSource
from rolegate.store.shipped import SHIPPED
from rolegate.store.source import RuleSource, report
from rolegate.store.sql.database import Database
from rolegate.store.sql.source import SqlSource
from rolegate.v1 import account_pb2, admin_pb2, oauth_pb2, policy_pb2

if TYPE_CHECKING:
    from rolegate.server.telemetry.tracing import Tracing

GRACE = 10.0

OPTIONS = (
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # Calls beyond this wait at their own client, so one connection cannot queue ahead of the rest.
    ("grpc.max_concurrent_streams", 128),
    # Or answered calls count until Python frees them, and a client within the limit is refused.
    ("grpc.http.overload_protection", 0),
    # By default gRPC cancels calls at random, health checks too, once 1,000 wait to be started.
    ("grpc.server.max_pending_requests", 32_768),
    ("grpc.server.max_pending_requests_hard_limit", 32_768),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
)


_POLICY = policy_pb2.DESCRIPTOR.services_by_name["PolicyService"]
_ACCOUNT = account_pb2.DESCRIPTOR.services_by_name["AccountService"]
_OAUTH = oauth_pb2.DESCRIPTOR.services_by_name["OAuthService"]
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
# Each service, and the least token that opens it.
_LEVELS = {
    _POLICY: Level.FRONTEND,
    _ACCOUNT: Level.ACCOUNT,
    _OAUTH: Level.ACCOUNT,
    _ADMIN: Level.ADMIN,
}

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Ready:
    listeners: tuple[Listener, ...]
    someone: tuple[str, str] | None  # a member and their workspace, for an example call


@dataclass(frozen=True, slots=True)
class WorkerGroup:
    """What a worker shares with the others."""

    folder: Path
    listeners: tuple[Listener, ...]
    supervisor: int  # a file descriptor that becomes readable when the supervisor is gone


async def work(
    settings: Settings, announce: Callable[[Ready], None], group: WorkerGroup | None
) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    credentials = _tls(settings)
    tokens = CallerTokens({Level.ADMIN: stored_admin_token(settings.state)} | settings.tokens)
    metrics = Metrics() if settings.metrics else None
    decision_log = DecisionLog(settings.decision_log) if settings.decision_log else None
    tracing = _tracing() if settings.otel else None
    database = Database(settings.database)
    source = await _source(settings, database, group)

    names = [service.full_name for service in _LEVELS]
    gate, feed = Gate(tokens, settings.policy_is_open, metrics), ChangeFeed()
    monitor = Monitor(source, database, feed, metrics, names)
    accounts = Accounts(source, database, gate)
    servicers: dict[ServiceDescriptor, object] = {
        _POLICY: PolicyService(source, database, gate, feed, metrics, decision_log, tracing),
        _ACCOUNT: AccountService(accounts),
        _OAUTH: OAuthService(accounts, source),
        _ADMIN: AdminService(source, database, monitor),
    }
    # Left on, SO_REUSEPORT would let a second server with another policy share the port unseen.
    server = grpc.aio.server(options=(*OPTIONS, ("grpc.so_reuseport", group is not None)))
    for service, level in _LEVELS.items():
        gate.serve(server, service, servicers[service], level)
    health_pb2_grpc.add_HealthServicer_to_server(monitor, server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    await monitor.look()
    await monitor.look_at_history()
    # The policy is millions of objects with no cycles, and a collection would walk them all.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)

    wanted = group.listeners if group else settings.listeners
    listeners = tuple(_listen(server, listener, credentials) for listener in wanted)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if group:
        loop.add_reader(group.supervisor, stop.set)
    await server.start()
    chores = [*monitor.chores(), _Rotation(tokens, decision_log).follow]
    if isinstance(source, SqlSource):
        chores.append(source.audit)
    tasks = [asyncio.create_task(repeat(chore)) for chore in chores]
    announce(Ready(listeners, _someone(monitor.in_force)))

    await stop.wait()
    if group:
        loop.remove_reader(group.supervisor)
    log.info("stopping")
    for task in tasks:
        task.cancel()
    await monitor.enter_graceful_shutdown()
    gate.stop()
    await server.stop(GRACE)
    if tracing:
        tracing.close()


def run_then_exit(serving: Coroutine[None, None, None]) -> NoReturn:
    """A thread that is stuck on a hung database would keep an ordinary exit waiting for ever."""
    asyncio.new_event_loop().run_until_complete(serving)
    sys.stdout.flush()
    os._exit(0)


class _Rotation:
    """Follows token files and the decision log as they are rotated."""

    def __init__(self, tokens: CallerTokens, decision_log: DecisionLog | None) -> None:
        self._tokens = tokens
        self._decision_log = decision_log
        self._faults: list[str] = []

    async def follow(self) -> None:
        faults = [str(fault) for fault in self._tokens.reload()]
        if faults and faults != self._faults:
            log.error("caller tokens refused", causes=faults)
        self._faults = faults
        if self._decision_log:
            self._decision_log.follow_rotation()


async def _source(settings: Settings, database: Database, group: WorkerGroup | None) -> RuleSource:
    if settings.rules == "database":
        database.migrate()
        return SqlSource(database)
    files = FileSource(settings.policies or SHIPPED, group.folder / "good.json" if group else None)
    await files.start()
    report(files.problems())
    database.migrate()
    return files


def _tls(settings: Settings) -> grpc.ServerCredentials | None:
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    clients = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    try:  # gRPC would only say that it cannot bind
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            trial.load_verify_locations(settings.tls_client_ca)
    except ssl.SSLError as error:
        raise Error(
            f"the TLS files must be PEM, with the certificate's own unencrypted key: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair], clients, require_client_auth=clients is not None)


def _tracing() -> "Tracing":
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        raise Error("--otel needs rolegate's `otel` extra: pip install '.[otel]'")
    from rolegate.server.telemetry.tracing import Tracing

    return Tracing()


def _listen(
    server: grpc.aio.Server, listener: Listener, credentials: grpc.ServerCredentials | None
) -> Listener:
    try:
        if credentials is None or listener.path:
            port = server.add_insecure_port(str(listener))
        else:
            port = server.add_secure_port(str(listener), credentials)
    except RuntimeError:
        raise Error(f"cannot listen on {listener}") from None
    return listener if listener.path else replace(listener, port=port)


def _someone(policy: Policy | None) -> tuple[str, str] | None:
    places = policy.workspaces.values() if policy else ()
    members = ((u, w.name) for w in places for u, p in w.people.items() if p.standing.roles)
    return next(members, None)
