"""Checks a JWT's signature with its issuer's key set, in which `kid`, `use` and `alg` are optional.

Where the token or a key has no `kid`, the keys that suit the token's algorithm are tried.
"""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

import anyio.to_thread
import httpx2
import jwt

from rolegate.client import Unavailable
from rolegate.common.sockets import is_loopback
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream.settings import USER_AGENT

# What each algorithm needs: a curve, or else a type of key. There is no HMAC, since a key set is
# public, and anyone could sign with a secret found in it.
_NEEDS = {f"{family}{bits}": ("RSA",) for family in ("RS", "PS") for bits in (256, 384, 512)} | {
    "ES256": ("P-256",),
    "ES256K": ("secp256k1",),
    "ES384": ("P-384",),
    "ES512": ("P-521",),
    "EdDSA": ("Ed25519", "Ed448"),
    "Ed25519": ("Ed25519",),
    "Ed448": ("Ed448",),
}
_IN_PYJWT = _NEEDS.keys() & jwt.algorithms.get_default_algorithms().keys()
_MOST_TRIED = 10  # keys for one token, since anyone can send a forged one that names no key
# These are all in seconds.
_CLOCK_SKEW = 30
_CACHED_FOR = 300
_REFETCH_AFTER = 30  # for a token whose key may be new
_RETRY_AFTER = 2  # when the key set could not be fetched


def signing_keys(key_set: object) -> list[Json]:
    """Returns a key set's keys that are not marked for another purpose, less any empty members."""
    listed = key_set.get("keys") if isinstance(key_set, dict) else None
    keys = (
        {member: value for member, value in key.items() if value not in (None, "", [])}
        for key in (listed if isinstance(listed, list) else ())
        if isinstance(key, dict)
    )
    return [
        key
        for key in keys
        if key.get("use", "sig") == "sig"
        # This is removed, since a library would refuse a public key that says "sign".
        if not isinstance(uses := key.pop("key_ops", None), list)
        or "verify" in uses
        or "sign" in uses
    ]


def possible_signers(keys: list[Json], header: Mapping[str, Any]) -> list[Json]:
    """Returns the keys that may have signed a token with this unverified header."""
    key_id, algorithm = header.get("kid"), str(header.get("alg"))
    signers = [
        key
        for key in keys
        if not key_id or key.get("kid") in (key_id, None)
        if key.get("alg") in (algorithm, None)
        if (key.get("crv") or key.get("kty")) in _NEEDS.get(algorithm, ())
    ]
    return sorted(signers, key=lambda key: key.get("kid") != key_id)[:_MOST_TRIED]


class KeySet:
    """An issuer's keys. A token with a known key never waits for the fetches that others cause."""

    def __init__(self, url: str) -> None:
        fetcher = _LocalFetcher if is_loopback(httpx2.URL(url).host) else jwt.PyJWKClient
        # Firewalls in front of some issuers turn away urllib's own User-Agent.
        headers = {"User-Agent": USER_AGENT}
        self._fetcher = fetcher(url, cache_jwk_set=False, headers=headers, timeout=5)
        self._keys: list[Json] = []
        self._fetched_at = -math.inf
        self._fetching = asyncio.Lock()
        self._outage, self._retry_at = "", 0.0

    async def claims(self, token: str) -> Json:
        """Returns the claims of a signed, unexpired token. Raises PyJWTError or Unavailable."""
        header = jwt.get_unverified_header(token)
        if str(header.get("alg")) not in _IN_PYJWT:
            raise jwt.InvalidAlgorithmError
        keys = await self._no_older_than(_CACHED_FOR)
        try:
            return await anyio.to_thread.run_sync(_decode, token, header, keys)
        except (jwt.PyJWKClientError, jwt.InvalidSignatureError):
            if _names_one_of(keys, header):
                raise
            if (newer := await self._no_older_than(_REFETCH_AFTER)) == keys:
                raise
        return await anyio.to_thread.run_sync(_decode, token, header, newer)

    async def _no_older_than(self, seconds: float) -> list[Json]:
        if monotonic() < self._fetched_at + seconds:
            return self._keys
        async with self._fetching:
            if monotonic() < self._fetched_at + seconds:
                return self._keys
            if monotonic() >= self._retry_at:
                try:
                    self._keys = await anyio.to_thread.run_sync(self._fetch)
                except (jwt.PyJWTError, ValueError, OSError) as error:
                    self._outage = f"the issuer's keys cannot be read: {error}"
                    self._retry_at = monotonic() + _RETRY_AFTER
                else:
                    self._fetched_at = monotonic()
                    return self._keys
        raise Unavailable(self._outage)

    def _fetch(self) -> list[Json]:
        if keys := signing_keys(self._fetcher.fetch_data()):
            return keys
        raise ValueError("its key set has no signing key")


def _decode(token: str, header: Json, keys: list[Json]) -> Json:
    algorithm, signers = header["alg"], possible_signers(keys, header)
    for signer in signers:
        # A key that is malformed is passed over like one that does not match.
        with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
            return jwt.decode(
                token,
                jwt.PyJWK(signer, algorithm),
                [algorithm],
                options={"require": ["exp"], "verify_aud": False},
                leeway=_CLOCK_SKEW,
            )
    if signers:
        raise jwt.InvalidSignatureError
    raise jwt.InvalidAlgorithmError if _names_one_of(keys, header) else jwt.PyJWKClientError


def _names_one_of(keys: list[Json], header: Json) -> bool:
    return bool(key_id := header.get("kid")) and any(key.get("kid") == key_id for key in keys)


class _LocalFetcher(jwt.PyJWKClient):
    """Fetches keys from loopback without the environment's HTTP proxy, which could forge them."""

    def fetch_data(self) -> Any:
        try:
            with httpx2.Client(transport=httpx2.HTTPTransport(), timeout=self.timeout) as http:
                return http.get(self.uri, headers=self.headers).raise_for_status().json()
        except httpx2.HTTPError as error:
            raise jwt.PyJWKClientConnectionError(str(error)) from None
