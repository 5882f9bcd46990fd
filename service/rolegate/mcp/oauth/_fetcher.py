"""Fetches an untrusted URL without letting it reach this server's own network (SSRF)."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, ip_address, ip_network
from typing import TypeVar

import httpx2

from rolegate.common.http_client import tls_context

_T = TypeVar("_T")
_Read = Callable[[httpx2.Response], Awaitable[_T]]

MOST_BYTES = 16 * 1024
_AT_ONCE = 64
_CONNECT_SECONDS = 2  # for each address
_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": "rolegate"}

_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Some versions of Python count these as global.
_SPECIAL = [ip_network(block) for block in ("192.0.0.0/24", "2002::/16", "3fff::/20")]


def _resolver() -> Callable[[str], Awaitable[list[str]]]:
    # A DNS look-up cannot be cancelled, so slow ones get their own pool and starve nothing else.
    pool = ThreadPoolExecutor(16, "rolegate-dns")

    async def resolve(host: str) -> list[str]:
        lookup = pool.submit(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        return [str(found[4][0]) for found in await asyncio.wrap_future(lookup)]

    return resolve


def _transport() -> httpx2.AsyncBaseTransport:
    return httpx2.AsyncHTTPTransport(verify=tls_context())


@dataclass(frozen=True, slots=True)
class PublicFetcher:
    """Returns the body of an https URL. Raises OSError with a message that is safe to show."""

    resolve: Callable[[str], Awaitable[Sequence[str]]] = field(default_factory=_resolver)
    transport: Callable[[], httpx2.AsyncBaseTransport] = _transport
    seconds: float = 5
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE))

    async def __call__(self, url: str) -> bytes:
        return await self.send(httpx2.Request("GET", url, headers=_HEADERS), _read_document)

    async def send(self, request: httpx2.Request, read: _Read[_T]) -> _T:
        """Sends any request in the same way, and returns what `read` makes of the response."""
        try:
            async with asyncio.timeout(self.seconds), self._slots:
                for address in await self._public_addresses(request.url.raw_host.decode()):
                    with suppress(httpx2.TransportError):
                        return await self._send_to(address, request, read)
        except TimeoutError:
            raise OSError(f"it did not arrive within {self.seconds:g} seconds") from None
        raise OSError("its host did not answer over https with a valid certificate")

    async def _public_addresses(self, host: str) -> Sequence[str]:
        addresses: Sequence[str] = ()
        with suppress(OSError):
            addresses = await self.resolve(host)
        # Both cases get the same message, so that nobody learns which internal names exist.
        if not addresses or not all(map(_is_public, addresses)):
            raise OSError("its host is unknown, or is not on the public internet")
        return addresses

    async def _send_to(self, address: str, request: httpx2.Request, read: _Read[_T]) -> _T:
        """Connects to the address that was checked, since a second look-up could give another.

        A bare transport follows no redirect and uses no proxy. Each fetch gets its own, so that a
        connection verified for one host is never reused for another at the same address.
        """
        pinned = httpx2.Request(
            request.method,
            request.url.copy_with(host=address),
            headers=request.headers,  # with the name in Host
            content=request.content,
            extensions={
                "sni_hostname": request.url.raw_host.decode(),
                "timeout": {"connect": _CONNECT_SECONDS},
            },
        )
        async with self.transport() as transport:
            return await read(await transport.handle_async_request(pinned))


async def _read_document(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise OSError(f"its host answered HTTP {response.status_code}, and not 200")
    return await read_body(response, MOST_BYTES)


async def read_body(response: httpx2.Response, most: int) -> bytes:
    """Returns the body without decompressing it. Raises OSError if it has over `most` bytes."""
    body = b""
    async for chunk in response.aiter_raw():
        if len(body := body + chunk) > most:
            raise OSError(f"it is over the limit of {most // 1024} KiB")
    return body


def _is_public(text: str) -> bool:
    address = ip_address(text)
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    special = address.is_multicast or any(address in block for block in _SPECIAL)
    return address.is_global and not special
