"""The gRPC server: its options, TLS, services and listeners."""

import ssl
from dataclasses import replace

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolegate.app.application import (
    ACCOUNT_SERVICE,
    ADMIN_SERVICE,
    OAUTH_SERVICE,
    POLICY_SERVICE,
    Application,
)
from rolegate.model import limits
from rolegate.model.errors import Error
from rolegate.server.grpc.dispatcher import Dispatcher, Streamer
from rolegate.server.grpc.health import Health
from rolegate.server.grpc.streams import Streams
from rolegate.server.listeners import Listener
from rolegate.server.settings import Settings
from rolegate.server.tokens import Level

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

# Each service, and the least token that opens it.
_LEVELS = {
    POLICY_SERVICE: Level.FRONTEND,
    ACCOUNT_SERVICE: Level.ACCOUNT,
    OAUTH_SERVICE: Level.ACCOUNT,
    ADMIN_SERVICE: Level.ADMIN,
}


class GrpcServer:
    def __init__(self, application: Application, dispatcher: Dispatcher, share_ports: bool) -> None:
        # Left on, SO_REUSEPORT would let a second server with another policy share the port unseen.
        self._server = grpc.aio.server(options=(*OPTIONS, ("grpc.so_reuseport", share_ports)))
        streams = self._streams = Streams(application, dispatcher)
        streamers: dict[str, Streamer] = {
            "StreamCheckInvoke": streams.check,
            "WatchPolicy": streams.watch,
        }
        for service, level in _LEVELS.items():
            dispatcher.serve(self._server, service, level, streamers)
        names = [service.full_name for service in _LEVELS]
        self._health = Health(application.monitor, names)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def listen(self, listener: Listener, credentials: grpc.ServerCredentials | None) -> Listener:
        """Returns the listener with the port that it got."""
        try:
            if credentials is None or listener.path:
                port = self._server.add_insecure_port(str(listener))
            else:
                port = self._server.add_secure_port(str(listener), credentials)
        except RuntimeError:
            raise Error(f"cannot listen on {listener}") from None
        return listener if listener.path else replace(listener, port=port)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        self._streams.stop()
        await self._server.stop(grace)


def tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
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
