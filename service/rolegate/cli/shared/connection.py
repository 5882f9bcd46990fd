"""Connects a command to a running service, and declares the flags for that."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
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
    def _settings(self) -> "Settings | None":
        return options.gateway_settings(self.gateway) if self.gateway else None

    @cached_property
    def client(self) -> "Client | Engine":
        return self._connect(Client, "Engine")  # type: ignore[no-any-return]

    def async_client(self) -> "AsyncClient | AsyncEngine":
        return self._connect(AsyncClient, "AsyncEngine")  # type: ignore[no-any-return]

    def _connect(self, kind: type[Client | AsyncClient], engine: str) -> Any:
        """`engine` is the name of the class to use for a gateway that asks no service."""
        needs = Level.ACCOUNT if self.as_user else self.needs
        try:
            if settings := self._settings:
                from rolegate.gateway.connection import client_arguments, engine_arguments

                if settings.server:
                    return kind(**client_arguments(settings, needs, self.state), timeout=_TIMEOUT)
                opened = resolve_name(f"rolegate.embedded:{engine}")
                return opened(**engine_arguments(settings), timeout=_TIMEOUT)
            target = self.server or options.DEFAULT_ADDRESS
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
            if error.code is grpc.StatusCode.UNAVAILABLE:
                settings = self._settings
                if (
                    target := settings.server
                    if settings
                    else self.server or options.DEFAULT_ADDRESS
                ):
                    raise Error(f"the service at {target} is unavailable: {error}") from None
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
        return with_flag_groups(command, flags, **fixed)

    return wrap
