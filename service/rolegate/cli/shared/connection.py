"""Connects a command to a running service, and declares the flags for that."""

import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, TypeVar

import grpc

from rolegate.cli.shared import options
from rolegate.client import AsyncClient, Client, RolegateError, Tls
from rolegate.client.channel import is_local
from rolegate.client.paging import blocking_pages
from rolegate.model.errors import Error
from rolegate.server.tokens import Level, configured_tokens, stored_admin_token

_TIMEOUT = 30.0
_Response = TypeVar("_Response")
_Client = TypeVar("_Client", Client, AsyncClient)
_Command = Callable[..., None]


@dataclass
class Connection:
    """A connection to the service. `connected` makes a flag of each field after `needs`."""

    needs: Level
    server: options.Server = ""
    state: options.State = options.DEFAULT_STATE
    server_tls: options.ServerTls = False
    server_ca: options.ServerCa = None
    client_cert: options.ClientCert = None
    client_key: options.ClientKey = None
    unsafe_plaintext: options.UnsafePlaintext = False
    as_user: options.As = ""

    @property
    def target(self) -> str:
        return self.server or options.DEFAULT_ADDRESS

    @cached_property
    def client(self) -> Client:
        return self._connect(Client)

    def async_client(self) -> AsyncClient:
        return self._connect(AsyncClient)

    def _connect(self, kind: type[_Client]) -> _Client:
        try:
            tls = Tls(ca=self.server_ca, cert=self.client_cert, key=self.client_key)
            return kind(
                self.target,
                token=self._token(),
                tls=tls if self.server_tls or tls != Tls() else None,
                timeout=_TIMEOUT,
                unsafe_plaintext=self.unsafe_plaintext,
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
                raise Error(f"the service at {self.target} is unavailable: {error}") from None
            raise

    def pages(self, method: Any, request: Any) -> Iterator[Any]:
        return blocking_pages(partial(self.call, method), request)

    def _token(self) -> str | None:
        """Returns the least powerful token that is enough for the command.

        The admin token in the state folder is sent only to a service on this machine.
        """
        sources = configured_tokens()
        stored = stored_admin_token(self.state)
        if is_local(self.target) and stored.file and os.access(stored.file, os.R_OK):
            sources.setdefault(Level.ADMIN, stored)
        needs = Level.ACCOUNT if self.as_user else self.needs
        enough = [level for level in sources if level >= needs]
        return sources[min(enough)].read()[0] if enough else None


def connected(needs: Level, *, delegable: bool = False) -> Callable[[_Command], _Command]:
    """Replaces a command's first parameter, a Connection, with one flag for each of its fields.

    `needs` is the level of token that the command needs. A `delegable` command also takes --as.
    If the parameter's type is a subclass of Connection, the subclass's fields become flags too.
    """

    def wrap(command: _Command) -> _Command:
        first, *own = inspect.signature(command).parameters.values()
        flags = [
            field.replace(kind=field.KEYWORD_ONLY)
            for field in list(inspect.signature(first.annotation).parameters.values())[1:]
            if delegable or field.name != "as_user"
        ]
        flags.sort(key=lambda field: field.name in Connection.__annotations__)  # last in --help

        @wraps(command)
        def run(**given: object) -> None:
            command(first.annotation(needs, **{f.name: given.pop(f.name) for f in flags}), **given)

        parameters = [*own, *flags]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return wrap
