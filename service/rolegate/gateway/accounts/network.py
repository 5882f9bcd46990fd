"""Sends OAuth requests to the URLs that a server's metadata names, which nobody has vouched for."""

import asyncio
import json
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2

from rolegate.common.http_client import tls_context
from rolegate.common.sockets import is_loopback
from rolegate.common.text import printable
from rolegate.gateway.settings import Server
from rolegate.mcp.oauth._fetcher import PublicFetcher, read_body

_SECONDS = 10  # for each request
_MOST_BYTES = 64 * 1024
_HEADERS = {"accept": "application/json", "accept-encoding": "identity", "user-agent": "rolegate"}


class OAuthError(Exception):
    """A step of the flow failed. The message is for the log, and holds no secret."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(printable(message, 500))
        self.code = code  # the `error` of an OAuth response


class Answer(NamedTuple):
    response: httpx2.Response  # for its status and headers
    fields: dict[str, Any]  # empty unless the body is a JSON object


class Network:
    """Reaches the public internet, and beyond that only the origins that gateway.toml names.

    A server on loopback may also name other ports there, since it can reach them itself.
    """

    def __init__(self, server: Server) -> None:
        self._named = {_origin(httpx2.URL(url)) for url in (server.url, server.issuer) if url}
        self._is_local = is_loopback(httpx2.URL(server.url).host)
        self._plaintext = server.unsafe_plaintext
        self._public = PublicFetcher(seconds=_SECONDS)

    def check(self, text: str) -> httpx2.URL:
        """Returns the URL if it is safe to send a secret, or a person, to. Raises OAuthError."""
        with suppress(httpx2.InvalidURL, ValueError):
            url = httpx2.URL(text)
            plaintext = self._plaintext or self._is_trusted(url)
            if url.host and (url.scheme == "https" or (url.scheme == "http" and plaintext)):
                return url
        raise OAuthError(f"it names {text}, which is not an https URL")

    async def send(
        self, method: str, url: str, headers: dict[str, str] | None = None, **body: Any
    ) -> Answer:
        """Follows no redirect. Raises OAuthError unless there is an answer."""
        target = self.check(url)
        request = httpx2.Request(method, target, headers=_HEADERS | (headers or {}), **body)
        if not self._is_trusted(target):
            try:
                return await self._public.send(request, _read)
            except OSError as error:
                fix = "if its authorization server is internal, set `issuer` in gateway.toml"
                raise OAuthError(f"{url} could not be read: {error} ({fix})") from None
        try:
            async with (
                asyncio.timeout(_SECONDS),
                httpx2.AsyncClient(
                    verify=tls_context(),
                    timeout=None,
                    trust_env=not is_loopback(target.host),
                ) as http,
            ):
                return await _read(await http.send(request, stream=True))
        except (OSError, httpx2.ConnectError) as error:
            raise OAuthError(f"{url} could not be read: {str(error) or 'it is too slow'}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:  # the message may quote a header
            raise OAuthError(f"{url} could not be read: {type(error).__name__}") from None

    def _is_trusted(self, url: httpx2.URL) -> bool:
        return _origin(url) in self._named or (self._is_local and is_loopback(url.host))


def _origin(url: httpx2.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


async def _read(response: httpx2.Response) -> Answer:
    body = await read_body(response, _MOST_BYTES)
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return Answer(response, fields)
    return Answer(response, {})
