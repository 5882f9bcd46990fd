"""Connects a command to a running service, and declares the flags for that."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import grpc

from rolegate.cli.shared import options
from rolegate.cli.shared.options import Command, flag, flags_of, with_flag_groups
from rolegate.client import AsyncClient, Client, RolegateError, Tls
from rolegate.client.channel import is_local
from rolegate.client.paging import MAX_PAGE_SIZE, blocking_pages, join_pages
from rolegate.model.errors import Error
from rolegate.server.tokens import Level, least_token

if TYPE_CHECKING:
    from rolegate.embedded import AsyncEngine, Engine
    from rolegate.gateway.settings import Settings

_TIMEOUT = 30.0
_Client = TypeVar("_Client", Client, AsyncClient)
_Response = TypeVar("_Response")


@dataclass
class TlsFlags:
    server_tls: Annotated[
        bool,
        flag("--server-tls", "Connect to the service with TLS, and trust the usual public CAs."),
    ] = False
    server_ca: Annotated[
        Path | None,
        flag("--server-ca FILE", "Connect to the service with TLS, and trust this CA (PEM)."),
    ] = None
    client_cert: Annotated[
        Path | None,
        flag("--client-cert FILE", "The client certificate to present to the service (PEM)."),
    ] = None
    client_key: Annotated[
        Path | None, flag("--client-key FILE", "The private key of --client-cert (PEM).")
    ] = None
    unsafe_plaintext: options.UnsafePlaintext = False

    def settings(self) -> Tls | None:
        tls = Tls(ca=self.server_ca, cert=self.client_cert, key=self.client_key)
        return tls if self.server_tls or tls != Tls() else None


@dataclass(kw_only=True)
class Connection:
    """A connection to the service. `connected` makes a flag of each field after `needs`."""

    needs: Level
    server: options.Server = ""
    gateway: options.Gateway = None
    state: options.State = options.DEFAULT_STATE
    tls: TlsFlags
    as_user: Annotated[
        str, flag("--as USER", "Act as this user, with only the admin rights that they have.")
    ] = ""

    @cached_property
    def settings(self) -> "Settings | None":
        """What --gateway names."""
        return options.gateway_settings(self.gateway) if self.gateway else None

    @property
    def target(self) -> str | None:
        """The service's address, or None for a gateway that has its own engine."""
        return self.settings.server if self.settings else self.server or options.DEFAULT_ADDRESS

    @cached_property
    def client(self) -> "Client | Engine":
        if self.settings and not self.target:
            from rolegate.gateway.connection import CommandEngine, engine_arguments

            return CommandEngine(**engine_arguments(self.settings), timeout=_TIMEOUT)
        return self._connect(Client)

    def async_client(self) -> "AsyncClient | AsyncEngine":
        if self.settings and not self.target:
            from rolegate.gateway.connection import open_client

            return open_client(self.settings)
        return self._connect(AsyncClient)

    def close(self) -> None:
        """Lets an engine finish its writes, if one was opened."""
        if "client" in vars(self):
            self.client.close()

    def _connect(self, kind: type[_Client]) -> _Client:
        needs, target = Level.ACCOUNT if self.as_user else self.needs, self.target or ""
        try:
            if self.settings:
                from rolegate.gateway.connection import client_arguments

                return kind(**client_arguments(self.settings, needs, self.state), timeout=_TIMEOUT)
            return kind(
                target,
                tls=self.tls.settings(),
                token=least_token(needs, self.state if is_local(target) else None),
                timeout=_TIMEOUT,
                unsafe_plaintext=self.tls.unsafe_plaintext,
            )
        except ValueError as error:
            raise Error(str(error)) from None

    def call(
        self, method: "grpc.UnaryUnaryMultiCallable[Any, _Response]", request: Any
    ) -> _Response:
        if self.as_user:
            request.on_behalf_of.user = self.as_user
        try:
            return self.client.call(method, request)
        except RolegateError as error:
            if error.code is grpc.StatusCode.UNAUTHENTICATED:
                hint = "set that variable, or give --state the folder that the service uses"
                raise Error(f"the service wants a token ({error}); {hint}") from None
            if error.code is grpc.StatusCode.UNAVAILABLE and self.target:
                raise Error(f"the service at {self.target} is unavailable: {error}") from None
            raise

    def list_all(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Any, _Response]",
        request: Any,
        field: str,
        limit: int | None = None,
    ) -> _Response:
        """Fetches a list, or its first `limit` items, and returns it as one page."""
        request.page_size = min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        pages: Iterator[Any] = blocking_pages(partial(self.call, method), request)
        whole: _Response = join_pages(pages, field, limit)
        return whole


def connected(needs: Level, *, delegable: bool = False) -> Callable[[Command], Command]:
    """Like `with_flag_groups`, for a command whose first parameter is a Connection or a subclass.

    `needs` is the level of token that the command needs. A `delegable` command also takes --as.
    """
    fixed: dict[str, Any] = {"needs": needs} if delegable else {"needs": needs, "as_user": ""}

    def wrap(command: Command) -> Command:
        first, *_ = inspect.signature(command).parameters.values()
        common, group = flags_of(Connection), flags_of(first.annotation)
        flags = [one for one in flags_of(command) if one.name not in fixed]
        # --help lists the command's own flags, the subclass's (--json last), and the connection's.
        flags.sort(key=lambda f: (f in common, f in group, f in group and f.name == "json"))

        @wraps(command)
        def then_close(**arguments: Any) -> None:
            with closing(arguments[first.name]):
                command(**arguments)

        return with_flag_groups(then_close, flags, **fixed)

    return wrap
