"""The gRPC server: its options, TLS, services and listeners."""

from dataclasses import replace
from math import ceil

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
from rolegate.server.certificates import Certificates
from rolegate.server.grpc.dispatcher import Dispatcher, NewerFrontEnds, Streamer
from rolegate.server.grpc.health import Health
from rolegate.server.grpc.streams import Streams
from rolegate.server.listeners import Listener
from rolegate.server.tokens import Level

OPTIONS = (
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # Calls beyond this wait at their own client, so one connection cannot queue ahead of the rest.
    ("grpc.max_concurrent_streams", 128),
    # With this on, answered calls count until Python frees them, which refuses innocent clients.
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

# The lowest level of token that each service accepts.
_LEVELS = {
    POLICY_SERVICE: Level.FRONTEND,
    ACCOUNT_SERVICE: Level.ACCOUNT,
    OAUTH_SERVICE: Level.ACCOUNT,
    ADMIN_SERVICE: Level.ADMIN,
}


class GrpcServer:
    def __init__(
        self, application: Application, dispatcher: Dispatcher, share_ports: bool, max_age: float
    ) -> None:
        # Only workers share a port. Otherwise a server with another policy could join it unnoticed.
        options = [*OPTIONS, ("grpc.so_reuseport", share_ports)]
        if max_age:
            # No grace period is set, so an old connection stays open until its calls have ended.
            options.append(("grpc.max_connection_age_ms", ceil(max_age * 1000)))
        self._server = grpc.aio.server(options=options)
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
